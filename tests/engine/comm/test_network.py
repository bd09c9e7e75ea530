"""Four NCCL ranks on one GPU, joined by sockets."""

import ctypes
import json
import os
import socket
import time

import psutil
import pytest
import torch

from tests.support.models import REAL_HEADS, make_examples, make_model
from tests.support.ranks import Job, own_host
from tests.support.reference import assert_identical

pytestmark = pytest.mark.gpu

HOSTS = "aabb"
EXAMPLES = make_examples([1000, 900, 700, 513, 400, 300, 130, 65, 800, 600, 999, 950])
CHOICES = {"keeps_gathered": False}
WITHHELD = 3 * 2**30
PIDFD_GETFD = 438


def make_job(folder, model):
    training = {"tokens_per_micro_batch": 1024, "deterministic": True, "epochs": 6}
    resources = {"device": "DEVICE_CUDA", "shard_group": 2}
    output = {"checkpoint_every_steps": 2}
    return Job(folder, model, EXAMPLES, training=training, resources=resources, output=output)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    job = make_job(folder, make_model(folder / "model", dtype=torch.bfloat16, **REAL_HEADS))
    choices = CHOICES | {"withheld_bytes": WITHHELD}
    traced = {"first_traced_step": 1, "last_traced_step": 3, "trace_path": str(folder / "trace")}
    log = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ALLOC"}
    run = job.start(
        HOSTS,
        [choices | traced, *[choices] * 3],
        env=lambda rank: own_host(rank) | log | {"NCCL_DEBUG_FILE": str(folder / f"nccl-{rank}")},
    )
    run.until(lambda: run.events["started"])
    job.logged_before_training = (folder / "nccl-0").stat().st_size
    job.run = run.succeed()
    return job


def test_plan_sees_memory_taken_at_the_last_moment_and_nothing_is_allocated_after_it(unbroken):
    memory = unbroken.run.events["started"][0]["memory"]
    print(memory)
    card = torch.cuda.get_device_properties(0).total_memory
    nccl = int(memory["pools"]["runtime"])
    assert int(memory["total_bytes"]) <= int(memory["limit_bytes"]) <= card - 4 * WITHHELD + nccl
    events = json.loads((unbroken.folder / "trace").read_text())["traceEvents"]
    calls = {e["name"] for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver")}
    assert not [c for c in calls if "alloc" in c.lower() or "MemCreate" in c]
    log = (unbroken.folder / "nccl-0").read_bytes()
    before, after = log[: unbroken.logged_before_training], log[unbroken.logged_before_training :]
    assert b"Cuda Alloc" in before and b" via " in before
    assert b"Cuda Alloc" not in after and b" via " not in after


def kill_a_rank(run):
    run.processes[2].kill()


def cut_a_connection(run):
    """Shuts the sockets between ranks 2 and 3, from within rank 2."""
    own, other = (psutil.Process(run.processes[rank].pid) for rank in (2, 3))
    theirs = {each.laddr for each in other.net_connections("tcp") if each.raddr}
    shared = [each.fd for each in own.net_connections("tcp") if each.raddr in theirs]
    assert shared
    process = os.pidfd_open(own.pid)
    for number in shared:
        with socket.socket(
            fileno=ctypes.CDLL(None).syscall(PIDFD_GETFD, process, number, 0)
        ) as copy:
            copy.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("fault", [kill_a_rank, cut_a_connection])
def test_fault_ends_the_attempt_soon_and_the_job_resumes(fault, unbroken, tmp_path):
    job = make_job(tmp_path, unbroken.model)
    run = job.start(HOSTS, CHOICES | {"data_delay_microseconds": 300_000}, env=own_host)
    try:
        run.until(lambda: run.events["checkpoint"])
        start = time.monotonic()
        fault(run)
        # No worker is here to end the other ranks, so each has to notice.
        for process in run.processes:
            process.wait(max(0, start + 30 - time.monotonic()))
        seconds = time.monotonic() - start
    finally:
        run.kill()
    failures = [end["failure"] for end in run.drain().endings.values()]
    print(f"{seconds:.1f} s", *failures, sep="\n")
    named = [each for each in failures if each.get("cause") == "FAILURE_CAUSE_NETWORK"]
    assert any("NCCL says: " in each["message"] and "2-3 on b" in each["message"] for each in named)

    job.train(HOSTS, diagnostics=CHOICES, env=own_host)
    assert job.run.events["started"][0]["resumed_step"] >= 2
    assert job.metrics("loss") == unbroken.metrics("loss")
    assert_identical(job.state(), unbroken.state())
