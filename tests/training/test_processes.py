"""Real processes over loopback give what one process gives."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from safetensors.torch import load_file

from everlearn.learner.backends import method_names
from everlearn.store.folder import Folder
from everlearn.store.status import status

WORKER = Path(__file__).with_name("worker.py")
STATEFUL = ["sparta", "cp-rank", "routed", "anchored", "o-lora-migu"]
# Each of these does only a part of what lora-replay, o-lora-migu, ewc, sparta or cp-rank does.
PARTS = ["seq-lora", "inc-lora", "o-lora", "seq-ft", "mtl", "replay", "sparta-replay", "cp-rank-no-op"]
PARTS += ["sparta-generative-replay", "cp-rank-generative-replay"]  # generative-replay covers their option
DISTINCT = [name for name in method_names() if name not in PARTS]
pytestmark = pytest.mark.xdist_group("processes")


def launch(nodes, per_node, *jobs):
    """The exit statuses and the output of `nodes` launchers of `per_node` processes, which do the jobs in turn."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} --nnodes {nodes}"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    started = [
        subprocess.Popen(
            [sys.executable, *launcher.split(), WORKER, json.dumps(jobs, default=str)],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node in range(nodes)
        for launcher in [f"{torchrun} --node-rank {node} --nproc-per-node {per_node}"]
    ]
    output = "".join(process.communicate(timeout=900)[0] for process in started)
    return [process.returncode for process in started], output


@pytest.fixture(scope="module")
def jobs(tiny_model, tmp_path_factory):
    """What the processes say to each other is the same for any family of model, except where it is sharded."""
    t5, llama = tiny_model("t5"), tiny_model("llama")
    on_t5 = [(t5, name) for name in ("anchored", "o-lora-migu", "lfpt5")]  # these watch its layers, or run it again
    sharded = [(llama, name) for name in (*STATEFUL, "sapt", "lfpt5")] + on_t5
    return SimpleNamespace(
        whole={"out": tmp_path_factory.mktemp("whole"), "cases": [(llama, name) for name in DISTINCT] + on_t5},
        sharded={"out": tmp_path_factory.mktemp("sharded"), "cases": sharded, "shard": True},
        killed={"out": tmp_path_factory.mktemp("killed"), "cases": [(t5, "cp-rank")]},
    )


@pytest.fixture(scope="module")
def alone(jobs, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    with pytest.MonkeyPatch.context() as patch:
        tiny.shorten_general_replies(patch, "drift", "rehearsal")
        runpy.run_path(WORKER)["main"](out, jobs.whole["cases"] + jobs.killed["cases"])
    return out


@pytest.fixture(scope="module")
def two_nodes(jobs):
    """Starting a process costs more than all that it does, so one launch does every job. It dies in the last."""
    statuses, output = launch(2, 1, jobs.whole, jobs.sharded, jobs.killed | {"die": 10})
    assert list(jobs.killed["out"].glob("*/private/unfinished/*/checkpoint.safetensors")), output[-4000:]
    return statuses


def assert_like(alone, job, processes):
    out, cases = job["out"], job["cases"]
    assert len(list(out.iterdir())) == len(cases)
    for folder in out.iterdir():
        reference = alone / folder.name
        assert status(Folder(folder))["matrix"] == status(Folder(reference))["matrix"], folder.name
        actual, expected = (load_file(next(path.glob("stages/002*/state.*"))) for path in (folder, reference))
        for key, tensor in expected.items():
            # Eigenvectors have no fixed sign, so anchored's moments are compared as F·Fᵀ.
            pair = [F @ F.T if key.endswith(".F") else F.double() for F in (actual[key], tensor)]
            assert torch.dist(*pair) <= 1e-2 * pair[1].norm() + 1e-6, (folder.name, key)
        ranks = [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]
        assert len(ranks) == processes and all(rank == ranks[0] for rank in ranks), folder.name
        single = json.loads((reference / "rank-0.json").read_text())
        for answer, expected_answer in zip(ranks[0]["answers"], single["answers"], strict=True):
            assert answer == expected_answer | {"confidence": pytest.approx(expected_answer["confidence"], abs=1e-3)}, (
                folder.name
            )


def test_two_processes_on_two_nodes_match_one_for_every_method(alone, jobs, two_nodes):
    assert_like(alone, jobs.whole, processes=2)


def test_a_model_sharded_over_two_processes_matches_one(alone, jobs, two_nodes):
    assert_like(alone, jobs.sharded, processes=2)
    held = json.loads(next(jobs.sharded["out"].glob("*/rank-1.held")).read_text())
    assert held == 0.5


def test_two_processes_of_which_one_is_killed_are_resumed_by_three_on_one_node(alone, jobs, two_nodes):
    assert 0 not in two_nodes
    statuses, output = launch(1, 3, jobs.killed)
    assert statuses == [0], output[-4000:]
    assert_like(alone, jobs.killed, processes=3)
