"""Loading by name from a hub on loopback, which serves one model and then falls silent."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SCRIPT = """
import glob, os, shutil, urllib.request
from everlearn import InputError
from everlearn.config import Hardware
from everlearn.learner.backends import is_sentence_encoder
from everlearn.models.generator import Generator
from everlearn.models import hub

hub._TIMEOUT_IF_CACHED, hardware = 1, Hardware(device="cpu", precision="fp32")
first = Generator("maker/tiny", hardware)
(absent,) = glob.glob(os.environ["HF_HOME"] + "/hub/*/.no_exist")
shutil.rmtree(absent)  # as in a cache that another program filled
urllib.request.urlopen(os.environ["HF_ENDPOINT"] + "/silence").close()
assert not is_sentence_encoder("maker/tiny")
assert Generator("maker/tiny", hardware).fingerprint == first.fingerprint
assert Generator("maker/tiny", hardware, revision=first.revision, four_bit=True).revision == "a" * 40
hub._TIMEOUT_IF_NOT_CACHED = 0.1
try:
    Generator("maker/other", hardware)
except InputError as error:
    print(error)
"""


def test_a_download_has_a_bar_and_a_silent_hub_is_asked_once_for_each_model(tiny_model, tmp_path):
    folder, silent, done, unanswered = Path(tiny_model("llama")), threading.Event(), threading.Event(), []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            if silent.is_set():
                unanswered.append(self.path.split("/")[2])
                done.wait()
                return
            file = folder / self.path.rpartition("/")[2]
            found = "/resolve/" in self.path and file.is_file()
            body = file.read_bytes() if found else b""
            if self.path == "/silence":
                silent.set()
            self.send_response(200 if found or silent.is_set() else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(body)))
            self.send_header(
                *("ETag", hashlib.sha256(body).hexdigest()) if found else ("X-Error-Code", "EntryNotFound")
            )
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        own |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        own |= {"no_proxy": "127.0.0.1", "TQDM_POSITION": "-1"}  # the second shows bars without a terminal
        try:
            ran = subprocess.run([sys.executable, "-c", SCRIPT], env=own, capture_output=True, text=True, timeout=120)
        finally:
            done.set()
            server.shutdown()
    assert ran.returncode == 0, ran.stderr
    assert "model.safetensors: 100%" in ran.stderr and "Loading weights" not in ran.stderr
    assert unanswered == ["tiny", "other"] and "your connection" in ran.stdout
