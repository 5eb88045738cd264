"""A user's files: reading them, and holding rows out."""
