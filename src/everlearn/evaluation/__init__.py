"""Answering inputs, and scoring the answers."""
