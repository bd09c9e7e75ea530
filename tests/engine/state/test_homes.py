"""Where state and activations live, and how rows are cut, changes speed and not the result."""

import re

import pytest
import torch

from tests.support.models import FAMILIES, make_examples, make_model
from tests.support.ranks import Job, gradients_job
from tests.support.reference import (
    assert_close,
    assert_identical,
    make_adapter,
    relative_errors,
    train_reference,
)

EXAMPLES = make_examples([70, 5, 65, 2, 64, 33, 66, 50, 67, 41, 9, 72, 60, 58, 71, 69])
ALL = {"offload": "OFFLOAD_ALL"}
STEPS = {"epochs": 3, "micro_batches_per_step": 4}
FIELDS = ("weights", "first_moments", "second_moments")


def deep_model(folder, family="qwen3_5_text", **settings):
    """The last two layers' activations never leave the device, so there are five."""
    if family.startswith("qwen3_5"):
        settings["layer_types"] = ["linear_attention", "full_attention"] * 2 + ["linear_attention"]
    return make_model(folder, family, num_hidden_layers=5, **settings)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return deep_model(tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="module")
def plain(deep, tmp_path_factory):
    return gradients_job(tmp_path_factory.mktemp("plain"), deep, EXAMPLES).train()


def memory(job):
    return job.run.events["started"][0]["memory"]


@pytest.mark.parametrize("family", [*FAMILIES, "lora"])
def test_all_on_the_host_matches_transformers(family, tmp_path):
    model = deep_model(tmp_path / "model", "qwen3_5" if family == "lora" else family)
    adapter = make_adapter(tmp_path / "adapter", model) if family == "lora" else None
    spec = {"adapter": str(adapter)} if adapter else {}
    for hosts in ("a", "aaa"):
        job = gradients_job(tmp_path / hosts, model, EXAMPLES, training=ALL, model_spec=spec)
        if hosts == "a":
            expected = train_reference(model, [EXAMPLES], job.spec["optimizer"], adapter=adapter)
        job.change(resources={"shard_group": len(hosts)}).train(hosts)
        on_host = {pool for pool, size in memory(job)["host_pools"].items() if int(size)}
        assert on_host >= {"weights", "activations"} | (
            set() if adapter else {"gradients", "optimizer"}
        )
        assert job.metrics("loss") == pytest.approx(expected.losses, rel=1e-4)
        assert_close(job.state("first_moments"), expected.first_gradients)


@pytest.mark.parametrize(
    ("hosts", "precision", "tied"),
    [("a", "FP32", True), ("aa", "BF16", False), ("aabb", "FP32", False)],
)
def test_placement_changes_no_bit_of_steps_evaluations_or_checkpoints(
    hosts, precision, tied, tmp_path
):
    model = deep_model(tmp_path / "model", tie_word_embeddings=tied)

    def train(name, training):
        training = STEPS | training | {"precision": f"PRECISION_{precision}", "eval_every_steps": 1}
        sections = {"training": training, "output": {"checkpoint_every_steps": 1}}
        return Job(tmp_path / name, model, EXAMPLES, EXAMPLES[:3], **sections).train(hosts)

    resident, offloaded = train("resident", {}), train("offloaded", ALL)
    for name in ("loss", "grad_norm", "eval_loss"):
        assert offloaded.metrics(name) == resident.metrics(name)
    for field in FIELDS:
        assert_identical(offloaded.state(field), resident.state(field))


@pytest.mark.parametrize(
    ("hosts", "choices", "training"),
    [
        ("a", {"row_tokens": 480}, {}),
        ("aa", {"row_tokens": 2560}, {}),
        ("aaa", {"row_tokens": 72}, ALL),
        # Examples end one token after a tile's edge, and within the convolution's window of it.
        ("a", {"tile_tokens": 64, "row_tokens": 72}, {"recompute": "RECOMPUTE_ALL"}),
        ("aa", {"tile_tokens": 24}, ALL),
        ("aa", {"reduces_once": True}, {}),
        ("aa", {"reduces_once": True, "keeps_gathered": True}, ALL),
        ("aabb", {"copies_within_hosts": True}, {}),
    ],
)
def test_any_rows_tiles_or_sharing_give_the_plain_gradients(
    hosts, choices, training, plain, tmp_path
):
    resources = {"shard_group": len(hosts)}
    job = gradients_job(tmp_path, plain.model, EXAMPLES, training=training, resources=resources)
    assert memory(job.train(hosts, diagnostics=choices)).items() >= choices.items()
    assert job.metrics("loss") == pytest.approx(plain.metrics("loss"), rel=1e-5)
    assert_close(job.state("first_moments"), plain.state("first_moments"))


def test_smallest_plan_splits_and_tiles_rows(tmp_path):
    wide = deep_model(tmp_path / "model", intermediate_size=1024)
    plain = gradients_job(tmp_path / "plain", wide, EXAMPLES).train()
    job = gradients_job(tmp_path, wide, EXAMPLES)
    job.change(resources={"memory_gib": int(job.plan()["min_memory_bytes"]) / 2**30}).train()
    assert memory(job)["tile_tokens"] < memory(job)["row_tokens"] < 160
    assert_close(job.state("first_moments"), plain.state("first_moments"))


def test_bf16_reductions_round_each_term_once(plain, tmp_path):
    training = {"reduce_in": "FLOAT_TYPE_BF16"}
    job = gradients_job(tmp_path, plain.model, EXAMPLES, training=training).train("aaa")
    errors = relative_errors(job.state("first_moments"), plain.state("first_moments"))
    # bf16 keeps 8 bits, and the small parameters are summed in fp32.
    assert errors["lm_head.weight"] > 2**-12 and max(errors.values()) < 2**-8
    assert errors["model.norm.weight"] < 1e-5


def test_bf16_moments_follow_fp32_and_resume_bit_for_bit(deep, tmp_path):
    def job(name, **optimizer):
        output = {"checkpoint_every_steps": 2}
        return Job(
            tmp_path / name, deep, EXAMPLES, training=STEPS, optimizer=optimizer, output=output
        )

    exact, whole = job("exact").train(), job("whole", moments="FLOAT_TYPE_BF16").train()
    sizes = [int(memory(each)["pools"]["optimizer"]) for each in (exact, whole)]
    assert sizes[1] == pytest.approx(sizes[0] / 2, rel=0.02)
    assert all(torch.equal(m, m.bfloat16().float()) for m in whole.state("second_moments").values())
    assert_close(whole.state("second_moments"), exact.state("second_moments"), 0.02)
    assert whole.metrics("loss") == pytest.approx(exact.metrics("loss"), rel=1e-3)

    resumed = job("resumed", moments="FLOAT_TYPE_BF16").change(training=ALL)
    run = resumed.start(diagnostics={"data_delay_microseconds": 50_000}).until_step(1)
    run.send(0, {"pause": {}})
    assert run.succeed().events["finished"][0]["paused"]
    assert_identical(resumed.train().state(), whole.state())


def test_save_is_streamed_where_its_copy_does_not_fit(plain, tmp_path):
    job = gradients_job(tmp_path, plain.model, EXAMPLES)
    roomy = job.plan()["memory"]
    assert int(roomy["host_pools"]["checkpoint"]) >= 12 * int(job.plan()["parameters"])
    job.change(resources={"host_memory_gib": int(roomy["total_bytes"]) / 2**30}).train()
    assert int(memory(job)["host_pools"]["checkpoint"]) == 0
    for field in FIELDS:
        assert_identical(job.state(field), plain.state(field))


def test_too_little_host_memory_is_refused_with_both_figures(tmp_path):
    model = make_model(
        tmp_path / "model", "qwen3", hidden_size=256, head_dim=64, intermediate_size=512
    )
    job = Job(tmp_path, model, EXAMPLES, training=ALL, resources={"device": "DEVICE_CUDA"})
    failure = job.ask(plan={"host_memory_bytes": 2**29}).fail()
    assert failure["field"] == "resources.host_memory_gib"
    needs = re.search(r"needs (\S+) MiB of host memory and has 512.0 MiB", failure["message"])
    assert 768 < float(needs[1]) < 832  # The program's own 768 MiB, and this model's state.
