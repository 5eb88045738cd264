import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import openai
import pytest
import tiny


@pytest.fixture(autouse=True)
def short_general_replies(monkeypatch):
    tiny.shorten_general_replies(monkeypatch, "drift", "rehearsal")


@pytest.fixture
def llama_server(monkeypatch):
    """Runs llama.cpp on a GGUF file, on a free loopback port, and yields an OpenAI client for it."""
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp is not installed")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return _running


@contextmanager
def _running(path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"llama-server --host 127.0.0.1 --port {port} --jinja --threads 1 --ctx-size 256 --flash-attn off".split()
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--model", path]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client,
    ):
        try:
            while True:
                assert process.poll() is None
                try:
                    client.get(f"http://127.0.0.1:{port}/health", cast_to=object)
                    break
                except (openai.APIConnectionError, openai.InternalServerError):
                    time.sleep(0.02)
            yield client
        finally:
            process.kill()
