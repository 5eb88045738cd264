"""Scores of single answers, and summaries of score matrices."""
