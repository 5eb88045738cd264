"""Real processes over loopback give what one process gives."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from everlearn import methods
from everlearn.store.folder import Folder
from everlearn.store.status import status

WORKER = Path(__file__).with_name("worker.py")
STATEFUL = ["sparta", "cp-rank", "routed", "anchored", "o-lora-migu"]
pytestmark = pytest.mark.xdist_group("processes")


def launch(nodes, each, **job):
    """The exit statuses and the output of `nodes` launchers of `each` processes."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} --nnodes {nodes}"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "EVERLEARN_CHECKPOINT_SECONDS": "0"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    started = [
        subprocess.Popen(
            [sys.executable, *launcher.split(), WORKER, json.dumps(job, default=str)],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node in range(nodes)
        for launcher in [f"{torchrun} --node-rank {node} --nproc-per-node {each}" if nodes * each > 1 else ""]
    ]
    output = "".join(process.communicate(timeout=900)[0] for process in started)
    return [process.returncode for process in started], output


def succeed(nodes, each, **job):
    statuses, output = launch(nodes, each, **job)
    assert statuses == [0] * nodes, output[-4000:]
    return output


@pytest.fixture(scope="module")
def cases(tiny_model):
    return [(tiny_model(kind), name) for kind in ("t5", "llama") for name in methods.names()]


@pytest.fixture(scope="module")
def alone(cases, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    succeed(1, 1, out=out, cases=cases)
    return out


def assert_like(alone, out, cases):
    assert len(list(out.iterdir())) == len(cases)
    for folder in out.iterdir():
        reference = alone / folder.name
        assert status(Folder(folder))["matrix"] == status(Folder(reference))["matrix"], folder.name
        found, expected = (load_file(next(place.glob("stages/002*/state.*"))) for place in (folder, reference))
        for key, tensor in expected.items():
            # Eigenvectors have no fixed sign, so anchored's moments are compared as F·Fᵀ.
            pair = [F @ F.T if key.endswith(".F") else F.double() for F in (found[key], tensor)]
            assert torch.dist(*pair) <= 1e-2 * pair[1].norm() + 1e-6, (folder.name, key)
        ranks = [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]
        assert all(own == ranks[0] for own in ranks), folder.name
        single = json.loads((reference / "rank-0.json").read_text())
        for ours, theirs in zip(ranks[0]["answers"], single["answers"], strict=True):
            assert ours == theirs | {"confidence": pytest.approx(theirs["confidence"], abs=1e-3)}, folder.name


def test_two_processes_match_one_for_every_method(alone, cases, tmp_path):
    succeed(1, 2, out=tmp_path, cases=cases)
    assert len(list(tmp_path.glob("*/rank-1.json"))) == len(cases)
    assert_like(alone, tmp_path, cases)


def test_two_nodes_match_one_process(alone, cases, tmp_path):
    chosen = [case for case in cases[: len(cases) // 2] if case[1] in STATEFUL]
    succeed(2, 1, out=tmp_path, cases=chosen)
    assert_like(alone, tmp_path, chosen)


def test_a_model_sharded_over_two_processes_matches_one(alone, cases, tmp_path):
    chosen = [case for case in cases if case[1] in [*STATEFUL, "sapt", "lfpt5"]]
    succeed(1, 2, out=tmp_path, cases=chosen, shard=True)
    assert_like(alone, tmp_path, chosen)
    held = json.loads(next(tmp_path.glob("*/rank-1.held")).read_text())
    assert held == 0.5


def test_two_processes_of_which_one_is_killed_are_resumed_by_three(alone, cases, tmp_path):
    chosen = [case for case in cases if case[1] == "cp-rank"][:1]
    assert launch(1, 2, out=tmp_path, cases=chosen, die=10)[0] != [0]
    assert list(tmp_path.glob("*/resume/checkpoint.safetensors"))
    succeed(1, 3, out=tmp_path, cases=chosen)
    assert_like(alone, tmp_path, chosen)
