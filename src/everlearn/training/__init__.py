"""The training loop that all methods share, with its checkpoints, seeds and metric tracking."""
