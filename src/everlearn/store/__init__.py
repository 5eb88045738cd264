"""A learner's folder: its records, and reading and writing them safely. Only `tensors` imports torch."""
