"""The one training loop, and what it can add to any method."""
