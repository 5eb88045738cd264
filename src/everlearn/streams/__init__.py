"""The published tasks, and streams of tasks."""
