"""`everlearn serve` serves a learner through an OpenAI-compatible API."""

import argparse
import os
from contextlib import suppress
from pathlib import Path

from everlearn.cli import flags
from everlearn.config import build
from everlearn.errors import require
from everlearn.serve.config import ServerConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, this machine only)"
    )
    parser.add_argument(
        "--port", type=int, default=8000, metavar="N", help="the port to listen on (default: 8000; 0 picks a free port)"
    )
    parser.add_argument("--api-key", metavar="KEY", help="the key that clients must send (default: EVERLEARN_API_KEY)")
    flags.add_threshold(parser)
    flags.add_fields(parser, ServerConfig, "limits")
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    flags.check_folder(args)
    limits, hardware = build(ServerConfig, flags.values(args, ServerConfig), "limit"), flags.hardware(args)
    for package in ("fastapi", "uvicorn", "prometheus_client"):
        require(package, "serve", "Serving")
    from everlearn.serve.server import Server

    api_key = os.environ.get("EVERLEARN_API_KEY") if args.api_key is None else args.api_key
    server = Server(
        Path(args.folder), hardware, limits, host=args.host, port=args.port, api_key=api_key, thresholds=args.threshold
    )
    print(server.url, flush=True)
    with suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to stop a server
        server.run()
