"""Speed and memory, side by side with PyTorch. docs/speed.md has the method."""
