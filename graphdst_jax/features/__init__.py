"""From text and states to the arrays that the model reads. NumPy only."""
