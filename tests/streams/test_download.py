import hashlib
import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pandas as pd
import pytest

from everlearn.caller import command_line
from everlearn.config import cache_folder
from everlearn.errors import EverlearnError, InputError
from everlearn.streams import download, hub_math, load_stream, load_tasks
from everlearn.streams.catalog import BENCHMARKS
from everlearn.streams.layouts import required_files

BASE_URLS, BLOB_IDS = download.BASE_URLS, download.BLOB_IDS
TRAIN = "math/gsm8k/train.jsonl"
FILES = {
    f"{split}.jsonl": "".join(
        json.dumps({"question": f"{split} {n}", "answer": f"#### {n}"}) + "\n" for n in range(40)
    ).encode()
    for split in ("train", "test")
}


class Handler(BaseHTTPRequestHandler):
    """Serves FILES, and gives each request the next of the server's faults."""

    def do_GET(self):
        fault = self.server.faults.pop(0) if self.server.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.starts.append(start)
        start = 0 if fault == "no ranges" else start
        body = FILES[self.path[1:]][start:]
        if fault == "missing" or not body:
            self.send_error(404 if body else 416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write({"cut": body[:100], "corrupt": body[::-1]}.get(fault, body))

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port):
    monkeypatch.setattr(download, "BASE_URLS", dict.fromkeys(BASE_URLS, f"http://127.0.0.1:{port}/"))


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.starts = [], []
        point_at(monkeypatch, server.server_port)
        ids = {
            f"math/gsm8k/{name}": hashlib.sha1(f"blob {len(body)}\0".encode() + body).hexdigest()
            for name, body in FILES.items()
        }
        monkeypatch.setattr(download, "BLOB_IDS", BLOB_IDS | ids)
        monkeypatch.setenv("EVERLEARN_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def fetch():
    return (download.ensure_files([BENCHMARKS["gsm8k"]], ["train"], None) / TRAIN).read_bytes()


def test_a_stream_downloads_once_and_shows_the_licence(server, tmp_path, caplog):
    (tmp_path / "s.yaml").write_text("tasks: [benchmark: gsm8k-a, benchmark: gsm8k-b]")
    with caplog.at_level(logging.INFO, "everlearn"):
        first, second = (load_tasks(load_stream(tmp_path / "s.yaml")) for _ in range(2))
    assert first == second
    assert [(len(task.train), len(task.test)) for task in first] == [(20, 40), (20, 40)]
    assert server.starts == [0, 0]
    assert caplog.text.count("Licence: MIT") == 1
    assert load_tasks(load_stream(tmp_path / "s.yaml"), data=tmp_path) == first


@pytest.mark.parametrize(
    ("faults", "starts"),
    [(["cut", "cut"], [0, 100, 200]), (["cut", "no ranges"], [0, 100]), (["cut", "corrupt"], [0, 100, 0])],
)
def test_a_download_recovers_from_transient_faults(server, faults, starts):
    server.faults += faults
    assert fetch() == FILES["train.jsonl"]
    assert server.starts == starts


@pytest.mark.parametrize(
    ("faults", "message", "resumes_at"),
    [(["cut"] * 3, "interrupted", 300), (["corrupt"] * 3, "hash", 0), (["missing"], "404", 0)],
)
def test_a_lasting_fault_leaves_no_file_and_the_next_call_recovers(server, tmp_path, faults, message, resumes_at):
    server.faults += faults
    with pytest.raises(EverlearnError, match=f'{message}.*data="DIR"'):
        fetch()
    assert not (tmp_path / TRAIN).exists()
    assert fetch() == FILES["train.jsonl"]
    assert server.starts[-1] == resumes_at


@pytest.mark.parametrize(
    ("suffix", "content"),
    [("", b"damaged"), (".partial", b"wrong start"), (".partial", b"x" * 9999), (".partial", FILES["train.jsonl"])],
    ids=["damaged", "wrong start", "too long", "whole but not renamed"],
)
def test_leftovers_in_the_cache_are_repaired(tmp_path, suffix, content):
    (tmp_path / TRAIN).parent.mkdir(parents=True)
    (tmp_path / (TRAIN + suffix)).write_bytes(content)
    assert fetch() == FILES["train.jsonl"]


def test_callers_at_the_same_time_share_one_download(server):
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: fetch(), range(3))) == {FILES["train.jsonl"]}
    assert server.starts == [0]


def test_offline_says_how_to_use_a_data_folder(monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        point_at(monkeypatch, not_listening.getsockname()[1])
        with (
            pytest.raises(InputError, match=f"Cannot reach.*DIR/{TRAIN} and pass --data DIR") as raised,
            command_line(),
        ):
            fetch()
    assert raised.value.argument == "data"


def test_data_with_no_address_is_asked_for_before_any_download(server, tmp_path):
    (tmp_path / "s.yaml").write_text("tasks: [benchmark: gsm8k-a, benchmark: c-stance]")
    with pytest.raises(InputError, match="BeyonderXX/TRACE") as raised:
        load_tasks(load_stream(str(tmp_path / "s.yaml")))
    assert raised.value.path == str(tmp_path / "TRACE/C-STANCE/train.json")
    assert raised.value.path in str(raised.value)
    assert server.starts == []


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for the hub's client. Each file holds subject problem, which names it."""
    requested = []

    def get(repo_id, filename, *, repo_type, revision):
        requested.append(filename)
        assert (repo_id, repo_type, len(revision)) == ("EleutherAI/hendrycks_math", "dataset", 40)
        path = tmp_path / f"{len(requested)}.parquet"
        pd.DataFrame([{"problem": f"é {filename}", "level": "Level 1", "solution": r"\boxed{2}"}]).to_parquet(path)
        return str(path)

    monkeypatch.setattr(hub_math, "hf_hub_download", get)
    return requested


def test_math_is_joined_from_the_hubs_subjects_once(hub, tmp_path):
    (tmp_path / "s.yaml").write_text("tasks: [benchmark: math]")
    (task,) = load_tasks(load_stream(str(tmp_path / "s.yaml")))
    for split, rows in (("train", task.train), ("test", task.test)):
        assert {row.text for row in rows} == {
            f"é {subject}/{split}-00000-of-00001.parquet" for subject in hub_math.SUBJECTS
        }
    assert load_tasks(load_stream(str(tmp_path / "s.yaml"))) == [task]
    assert len(hub) == 14


def test_a_failed_download_of_math_leaves_no_part_of_it(hub, monkeypatch, tmp_path):
    get = hub_math.hf_hub_download

    def fails_late(*names, **keywords):
        if len(hub) == 3:
            raise OSError("cut")
        return get(*names, **keywords)

    monkeypatch.setattr(hub_math, "hf_hub_download", fails_late)
    with pytest.raises(EverlearnError, match="cut.*DIR/math/MATH/train.jsonl and pass data="):
        download.ensure_files([BENCHMARKS["math"]], ["train"], None)
    assert not (tmp_path / "math/MATH/train.jsonl").exists()


def test_a_data_folder_is_never_downloaded_into(server, tmp_path):
    with pytest.raises(InputError, match="dbpedia.train.json is missing.*leave out `data`"):
        load_tasks(load_stream("standard-1"), data=tmp_path)
    with pytest.raises(InputError, match="data folder.*does not exist"):
        load_tasks(load_stream("standard-1"), data=tmp_path / "typo")
    assert server.starts == []
    assert not list(tmp_path.iterdir())


def test_the_cache_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("EVERLEARN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "everlearn"


def test_the_shipped_hashes_are_exactly_those_needed(tmp_path):
    needed = {
        path.relative_to(tmp_path).as_posix()
        for benchmark in BENCHMARKS.values()
        if benchmark.folder.startswith(tuple(start.rstrip("/") for start in BASE_URLS))
        for path in required_files(benchmark, tmp_path, ["train", "test"])
    }
    assert needed == set(BLOB_IDS)


def test_addresses_and_hashes_are_the_recorded_ones(shared_data):
    recorded = json.loads((shared_data / "upstream_files.json").read_bytes())
    shipped = {
        url + name.removeprefix(start): blob
        for name, blob in BLOB_IDS.items()
        for start, url in BASE_URLS.items()
        if name.startswith(start)
    }
    assert shipped.items() <= {file["url"]: file["git_blob_sha1"] for file in recorded}.items()
    labels = "CL_Benchmark/TC/dbpedia/labels.json"
    assert download._blob_id(shared_data / labels) == BLOB_IDS[labels]
