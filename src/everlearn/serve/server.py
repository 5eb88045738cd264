"""Starts and stops the server: its socket, uvicorn's event loop, and the worker and reloader threads."""

import asyncio
import errno
import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import uvicorn

from everlearn import distributed
from everlearn.backend.predictor import input_log
from everlearn.config import Hardware
from everlearn.errors import InputError
from everlearn.serve.app import create_app
from everlearn.serve.config import ServerConfig
from everlearn.serve.reloader import ModelReloader
from everlearn.serve.worker import Worker

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2.0  # at shutdown, for clients that are still sending a request or receiving an answer


class Server:
    """Serves one learner's folder over HTTP. Clients use `url` as their base URL."""

    def __init__(
        self,
        path: Path,
        hardware: Hardware,
        config: ServerConfig,
        *,
        host: str,
        port: int,
        api_key: str | None,
        thresholds: Mapping[str, float] | None = None,
    ) -> None:
        """Bind the port and then load the model, so that a port in use is reported before a load of minutes."""
        if api_key is not None and not (api_key and all("!" <= char <= "~" for char in api_key)):
            raise InputError(
                "The API key is empty, or has a space or a character outside ASCII. "
                "Check --api-key and EVERLEARN_API_KEY, or leave both out."
            )
        if distributed.size() > 1:
            raise InputError("A server is one process. Start it without torchrun, once for each device.")
        self.socket = _listen(host, port)
        address, port = self.socket.getsockname()[:2]
        url_host = f"[{address}]" if ":" in address else address  # an IPv6 address needs brackets
        self.url = f"http://{url_host}:{port}/v1"
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("Anyone who can reach %s may use this learner. To stop that, set --api-key.", address)
        try:
            self.reloader = ModelReloader(path, hardware, thresholds)
            self.reloader.require_model().predictor.check_abstain(config.abstain)
        except BaseException:
            self.socket.close()
            raise
        self.worker = Worker(self.reloader, config)
        # There is no access log, because a URL may contain a client's text.
        uvicorn_config = uvicorn.Config(
            create_app(self.worker, api_key), access_log=False, log_config=None, lifespan="off", ws="none"
        )
        self._http = _HttpServer(uvicorn_config, self.worker)

    def run(self) -> None:
        """Serve until `stop` is called or a signal arrives. Requests that were accepted by then are still answered."""
        stopping = threading.Event()
        threads = [
            threading.Thread(target=self.worker.run, name="worker", daemon=True),
            threading.Thread(target=self.reloader.run, args=[stopping], name="reloader", daemon=True),
        ]
        for thread in threads:
            thread.start()
        input_log.addFilter(once := _LogOnceFilter())
        try:
            self._http.run([self.socket])
        finally:
            stopping.set()
            self.worker.close()
            for thread in threads:
                thread.join()
            input_log.removeFilter(once)
            self.socket.close()

    def stop(self) -> None:
        self._http.should_exit = True


class _HttpServer(uvicorn.Server):
    """A uvicorn server that, at shutdown, drops the remaining connections once the worker has been idle for a while.

    Uvicorn would wait for a stalled client forever, and its own shutdown timeout would also cut off long answers.
    """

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
        last_busy = time.monotonic()
        while time.monotonic() - last_busy < _GRACE_SECONDS:
            await asyncio.sleep(0.05)
            if self.worker.busy:
                last_busy = time.monotonic()
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class _LogOnceFilter(logging.Filter):
    """Lets each message through once. Warnings about the inputs of `predict` would otherwise repeat for each batch."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.msg not in self._seen
        self._seen.add(record.msg)
        return is_new


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError(f"A port is a number from 0 to 65535, not {port}.")
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # asyncio turns Nagle's algorithm off only if the socket names its protocol. Left on, it delays replies.
        listener = socket.socket(family, socket_type, protocol)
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
                f"Port {port} on {host} is taken. Stop the program that uses it, or choose another with --port."
            ) from None
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port.") from None
    return listener
