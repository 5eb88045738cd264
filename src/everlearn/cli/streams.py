"""`everlearn streams` lists the built-in streams, or one stream's tasks and their licences."""

import argparse
import json
from os.path import normpath
from typing import TYPE_CHECKING

from everlearn.cli import flags
from everlearn.cli.keys import StreamSummary
from everlearn.console import table

if TYPE_CHECKING:
    from everlearn.streams import Stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "stream", nargs="?", metavar="STREAM", help="show the tasks of this stream, or of this YAML file"
    )
    flags.add_json(parser)


def main(args: argparse.Namespace) -> None:
    from everlearn.streams import BUILT_IN_STREAMS, load_stream

    if args.stream is None:
        streams = [_describe(load_stream(name)) for name in BUILT_IN_STREAMS]
        rows = [[stream["name"], str(len(stream["tasks"])), stream["description"]] for stream in streams]
        print(json.dumps(streams) if args.json else table([["stream", "tasks", "description"], *rows]))
        return
    stream = _describe(load_stream(args.stream))
    rows = [["-" if value is None else str(value) for value in task.values()] for task in stream["tasks"]]
    print(json.dumps(stream) if args.json else table([list(stream["tasks"][0]), *rows]))


def _describe(stream: "Stream") -> StreamSummary:
    tasks: list[dict[str, str | int | None]] = [
        {
            "name": entry.name,
            "metric": entry.metric or getattr(entry.benchmark, "metric", None),
            "epochs": entry.overrides.epochs or getattr(entry.benchmark, "epochs", None),
            "licence": getattr(entry.benchmark, "licence", None),
            "source": entry.benchmark.authors if entry.benchmark else normpath(str(entry.train)),
        }
        for entry in stream.entries
    ]
    return {"name": stream.name, "description": stream.description, "tasks": tasks}
