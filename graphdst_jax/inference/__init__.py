"""Running a trained model over conversations."""
