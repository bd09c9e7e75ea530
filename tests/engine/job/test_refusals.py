import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import make_examples, make_model
from tests.support.ranks import Job, Run

EXAMPLES = make_examples([100, 110, 120])
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def source(hybrid, tmp_path):
    return shutil.copytree(hybrid, tmp_path / "source")


def edit_config(source, **changes):
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | changes))


def edit_tensors(source, changes):
    tensors = load_file(source / "model.safetensors") | changes
    save_file({n: t for n, t in tensors.items() if t is not None}, source / "model.safetensors")


def refusal(job, **planning):
    failure = job.ask(plan=planning).fail()
    assert failure["kind"] == "FAILURE_KIND_JOB"
    return failure["message"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: None}, f"tensor {UP} is missing"),
        ({UP: torch.zeros(48, 80)}, f"{UP} has shape [48,80], and config.json needs [80,48]"),
        ({UP: torch.zeros(80, 48, dtype=torch.float8_e4m3fn)}, f"{UP} is F8_E4M3"),
        ({UP + "_scale": torch.ones(1)}, f"{UP}_scale has no place"),
    ],
)
def test_bad_tensor(changes, cause, source, tmp_path):
    edit_tensors(source, changes)
    assert cause in refusal(Job(tmp_path, source, EXAMPLES))


def test_truncated_weights(source, tmp_path):
    path = source / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    assert f"{path} is not a whole safetensors file" in refusal(Job(tmp_path, source, EXAMPLES))


def test_tied_config_with_a_head_of_its_own(source, tmp_path):
    edit_config(source, tie_word_embeddings=True)
    assert "lm_head.weight differs" in refusal(Job(tmp_path, source, EXAMPLES))


def test_sliding_window_that_an_example_exceeds(tmp_path):
    source = make_model(tmp_path / "source", "mistral", sliding_window=119)
    assert "sliding_window is 119" in refusal(Job(tmp_path, source, EXAMPLES))
    edit_config(source, sliding_window=None)
    assert not Job(tmp_path, source, EXAMPLES).plan()["warnings"]


def test_shape_without_a_kernel(hybrid, tmp_path):
    job = Job(tmp_path, hybrid, EXAMPLES, resources={"device": "DEVICE_CUDA"})
    assert re.search(r"kernel.*\d+|\d+.*kernel", refusal(job))


def test_fp32_on_a_gpu(hybrid, tmp_path):
    job = Job(tmp_path, hybrid, EXAMPLES, resources={"device": "DEVICE_CUDA"})
    assert "bf16" in refusal(job.change(training={"precision": "PRECISION_FP32"}))


def test_job_that_cannot_fit_is_told_what_would(hybrid, tmp_path):
    job = Job(tmp_path, hybrid, make_examples([1000]), training={"tokens_per_micro_batch": 1024})
    limit = int(job.plan()["min_memory_bytes"]) - 100_000
    message = refusal(job, device_memory_bytes=limit)
    ranks, tokens = map(int, re.search(r"ranks: (\d+), or .*batch: (\d+)", message).groups())
    assert job.change(resources={"ranks": ranks}).plan(device_memory_bytes=limit)
    assert refusal(job.change(resources={"ranks": ranks - 1}), device_memory_bytes=limit)
    training = {"tokens_per_micro_batch": tokens}
    cut = Job(tmp_path / "cut", hybrid, make_examples([tokens]), training=training)
    assert cut.plan(device_memory_bytes=limit)


def test_example_longer_than_the_models_positions_is_named(source, tmp_path):
    edit_config(source, max_position_embeddings=119)
    [warning] = Job(tmp_path, source, EXAMPLES).plan()["warnings"]
    assert "an example has 120 tokens, and the model was made for 119" in warning


def test_self_test_passes_on_a_cpu_and_blames_the_host_for_a_missing_gpu():
    assert Run([{"spec": {"resources": {"device": "DEVICE_CPU"}}, "check": {}}]).succeed()
    failure = Run([{"check": {"gpu_index": 99}}]).fail()
    assert (failure["kind"], failure["cause"]) == ("FAILURE_KIND_HOST", "FAILURE_CAUSE_DEVICE")


def test_saves_that_cannot_fit_on_the_disk(hybrid, tmp_path):
    checkpoint = int(Job(tmp_path, hybrid, EXAMPLES).plan()["disk"]["checkpoint_bytes"])
    saves = 2 * shutil.disk_usage(tmp_path).free // checkpoint
    job = Job(
        tmp_path,
        hybrid,
        EXAMPLES[:1],
        training={"epochs": saves},
        output={"checkpoint_every_steps": 1, "keep_checkpoints": saves},
    )
    run = job.start()
    assert "lower output.keep_checkpoints" in run.fail()["message"]
    assert not run.events["started"]


def test_folder_that_holds_something_else(hybrid, tmp_path):
    job = Job(tmp_path, hybrid, EXAMPLES)
    job.out.mkdir()
    (job.out / "thesis.tex").write_text("mine")
    assert "thesis.tex" in refusal(job)
    assert job.start().fail()["field"] == "output.dir"
    assert [path.name for path in job.out.iterdir()] == ["thesis.tex"]


def test_non_finite_loss_fails_and_publishes_no_model(hybrid, tmp_path):
    job = Job(tmp_path, hybrid, EXAMPLES, optimizer={"learning_rate": 1e30})
    failure = job.start().fail()
    assert failure["kind"] == "FAILURE_KIND_JOB"
    assert re.match(r"step [23] is not finite", failure["message"])
    assert not (job.out / "model").exists()
    failed = (job.out / "metrics.jsonl").read_text()

    # The corrected job may use the folder, and keeps the failed one's log.
    assert Job(tmp_path, hybrid, EXAMPLES).train().metrics("step") == [1, 2, 3]
    assert (job.out / "metrics-earlier-1.jsonl").read_text() == failed
