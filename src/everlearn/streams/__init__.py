"""Streams (ordered lists of tasks to learn) and the published benchmarks that they are made of."""

from everlearn.streams.stream_file import BUILT_IN_STREAMS, Stream, TaskEntry, load_stream
from everlearn.streams.tasks import load_tasks

__all__ = ["BUILT_IN_STREAMS", "Stream", "TaskEntry", "load_stream", "load_tasks"]
