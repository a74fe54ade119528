"""Graph-DST in PyTorch, written from the paper independently of the JAX model, to check and time it against."""
