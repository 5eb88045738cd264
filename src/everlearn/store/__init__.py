"""A learner's folder: its records, and reading and writing them safely. Nothing here imports torch."""
