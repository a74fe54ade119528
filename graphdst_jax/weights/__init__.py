"""Model directories, and weights from and for other libraries."""
