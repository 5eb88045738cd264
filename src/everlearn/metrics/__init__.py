"""Metrics for single answers, for a task's test rows, and for the score matrix of a run."""
