"""Examples and tasks, and the readers that make them. Nothing here imports torch."""
