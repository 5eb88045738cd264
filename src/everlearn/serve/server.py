"""A learner behind a socket: the HTTP loop, the worker's thread and the follower's."""

import asyncio
import errno
import ipaddress
import logging
import os
import socket
import threading
import time
from pathlib import Path

import uvicorn

from everlearn import distributed
from everlearn.backend.predictor import input_log
from everlearn.config import Hardware
from everlearn.errors import InputError
from everlearn.serve.app import make_app
from everlearn.serve.follower import Follower
from everlearn.serve.limits import Limits
from everlearn.serve.worker import Worker

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2.0  # at shutdown, for clients that are still sending a request or receiving an answer


class Server:
    def __init__(
        self, path: Path, hardware: Hardware, limits: Limits, *, host: str, port: int, api_key: str | None
    ) -> None:
        """Takes the port before it loads the model, which may take minutes."""
        if api_key is not None and not (api_key and all("!" <= char <= "~" for char in api_key)):
            raise InputError(
                "The API key is empty, or has a space or a character outside ASCII. "
                "Check --api-key and EVERLEARN_API_KEY, or leave both out."
            )
        if distributed.size() > 1:
            raise InputError("A server is one process. Start it without torchrun, once for each device.")
        self.socket = _listen(host, port)
        address, port = self.socket.getsockname()[:2]
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("Anyone who can reach %s may use this learner. To stop that, set --api-key.", address)
        try:
            self.follower = Follower(path, hardware)
            self.follower.current().predictor.check_abstain(limits.abstain)
        except BaseException:
            self.socket.close()
            raise
        self.worker = Worker(self.follower, limits)
        # No access log: an address may hold a client's text.
        config = uvicorn.Config(
            make_app(self.worker, api_key), access_log=False, log_config=None, lifespan="off", ws="none"
        )
        self._http = _HttpServer(config, self.worker)

    def run(self) -> None:
        """Until `stop` or a signal. Requests that were accepted by then are still answered."""
        closing = threading.Event()
        threads = [
            threading.Thread(target=self.worker.run, name="worker", daemon=True),
            threading.Thread(target=self.follower.run, args=[closing], name="follower", daemon=True),
        ]
        for thread in threads:
            thread.start()
        input_log.addFilter(once := _Once())
        try:
            self._http.run([self.socket])
        finally:
            closing.set()
            self.worker.close()
            for thread in threads:
                thread.join()
            input_log.removeFilter(once)
            self.socket.close()

    def stop(self) -> None:
        self._http.should_exit = True


class _HttpServer(uvicorn.Server):
    """Uvicorn waits for every connection before it stops, and its own time limit would also cut long answers."""

    def __init__(self, config: uvicorn.Config, worker: Worker) -> None:
        super().__init__(config)
        self.worker = worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_stalled_clients())
        try:
            await super().shutdown(sockets)
        finally:
            dropping.cancel()

    async def _drop_stalled_clients(self) -> None:
        last_work = time.monotonic()
        while time.monotonic() - last_work < _GRACE_SECONDS:
            await asyncio.sleep(0.05)
            if self.worker.busy:
                last_work = time.monotonic()
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class _Once(logging.Filter):
    """A warning that suits one `predict` would otherwise come with every batch."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        new = record.msg not in self.said
        self.said.add(record.msg)
        return new


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError(f"A port is a number from 0 to 65535, not {port}.")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # asyncio turns Nagle's algorithm off only where the protocol is named. Left on, it delays replies.
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError):
        raise InputError(f"{host!r} is not an address of this machine. Check --host.") from None
    try:
        if os.name == "posix":  # so that a restart need not wait; on Windows it would steal a port in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise InputError(
                f"Port {port} on {host} is taken. Stop what uses it, or choose another with --port."
            ) from None
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port.") from None
    return listener
