import json
from pathlib import Path

import pytest

from tests.support.models import make_examples, make_model
from tests.support.ranks import Job
from tests.support.reference import assert_identical

EXAMPLES = make_examples([150] * 4)
TRAINING = {"epochs": 6, "micro_batches_per_step": 2}
STALL = {"data_delay_microseconds": 250_000}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), "llama")


def profile(job, hosts, diagnostics):
    """Asks the last rank for a trace, and pauses the job once rank 0 has answered."""
    run = job.start(hosts, diagnostics)
    run.send(len(hosts) - 1, {"trace": {}})
    run.until(lambda: run.events["profile"] and run.events["status"][-1]["wait_seconds"])
    run.send(0, {"pause": {}})
    [result] = run.succeed().events["profile"]
    return result, run


def test_stalled_input_is_named_and_the_result_is_unchanged(model, tmp_path):
    job = Job(tmp_path / "job", model, EXAMPLES, training=TRAINING)
    result, run = profile(job, "a", STALL)
    parts = {part["name"]: part["seconds"] for part in result["parts"]}
    assert result["largest_loss"] == "data" and parts["data"] >= 0.5
    assert parts["products"] > 0 and parts["network"] == 0
    assert sum(parts.values()) == pytest.approx(result["seconds"], rel=0.01)
    calls = {entry["name"]: int(entry["calls"]) for entry in result["host_operations"]}
    assert calls["forward"] == 2 * 3 and calls["aten::mm"] > 0
    assert Path(result["trace_path"]).parent == job.out / "profiles"
    assert json.loads(Path(result["trace_path"]).read_text())["traceEvents"]
    assert run.events["status"][-1]["wait_seconds"]["data"] >= 0.5

    plain = Job(tmp_path / "plain", model, EXAMPLES, training=TRAINING)
    assert_identical(job.train().state(), plain.train().state())


def test_lagging_rank_is_named(model, tmp_path):
    job = Job(tmp_path, model, EXAMPLES, training=TRAINING)
    result, _ = profile(job, "aa", [{}, {"data_delay_microseconds": 1_000_000}])
    assert (result["largest_loss"], result["lagging_rank"]) == ("network", 1)
    assert "wait for rank 1" in result["advice"]
