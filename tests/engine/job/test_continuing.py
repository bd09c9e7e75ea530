"""Schedules, and jobs that go on from others."""

import json
import shutil

import pytest
import torch
import transformers

from tests.support.models import load_model, make_examples
from tests.support.ranks import Job
from tests.support.reference import assert_identical, mean_loss

EXAMPLES = make_examples([150, 140])
CONSTANT = {"schedule": "SCHEDULE_CONSTANT"}


def rates(name, warmup, steps, **settings):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1e-3)
    schedule = transformers.get_scheduler(
        name, optimizer, warmup, steps, scheduler_specific_kwargs=settings
    )
    return [1e-3 * schedule.lr_lambdas[0](step) for step in range(steps)]


def test_warmup_ratio_and_lowest_rate_follow_transformers(hybrid, tmp_path):
    optimizer = {"warmup_ratio": 0.25, "min_learning_rate_ratio": 0.1}
    job = Job(tmp_path, hybrid, EXAMPLES, training={"epochs": 5}, optimizer=optimizer).train()
    assert job.metrics("learning_rate") == pytest.approx(
        rates("cosine_with_min_lr", 3, 10, min_lr_rate=0.1)
    )


def test_warmup_that_outlasts_the_job_is_named(hybrid, tmp_path):
    job = Job(tmp_path, hybrid, EXAMPLES, optimizer={"warmup_steps": 30})
    assert "warm-up takes 30 steps and the job has 2" in job.plan()["warnings"][0]
    assert (
        job.change(training={"max_steps": 1}).ask(plan={}).fail()["field"]
        == "optimizer.warmup_steps"
    )


def test_finished_job_continues_as_if_it_had_been_longer(hybrid, tmp_path):
    whole = Job(
        tmp_path / "whole", hybrid, EXAMPLES, training={"epochs": 3}, optimizer=CONSTANT
    ).train()
    job = Job(tmp_path, hybrid, EXAMPLES, optimizer=CONSTANT).train()
    earlier = (job.out / "model/model.safetensors").read_bytes()
    assert job.change(training={"epochs": 3}).train().run.events["started"][0]["resumed_step"] == 2
    assert job.metrics("loss") == whole.metrics("loss")
    assert (job.out / "model-step-2/model.safetensors").read_bytes() == earlier
    assert_identical(
        load_model(job.out / "model").state_dict(), load_model(whole.out / "model").state_dict()
    )

    assert "may only be raised" in job.change(training={"epochs": 2}).ask(plan={}).fail()["message"]
    shutil.rmtree(job.out / "checkpoints")
    assert (
        "no checkpoint to go on from"
        in job.change(training={"epochs": 4}).start().fail()["message"]
    )


def test_plan_gives_the_rate_that_follows(hybrid, tmp_path):
    job = Job(tmp_path, hybrid, EXAMPLES, training={"epochs": 4, "max_steps": 3}).train()
    expected = rates("cosine", 0, 8)
    assert job.change(training={"max_steps": 0}).plan()["next_learning_rate"] == pytest.approx(
        expected[3]
    )
    assert job.train().metrics("learning_rate") == pytest.approx(
        rates("cosine", 0, 3) + expected[3:]
    )


def test_branch_starts_from_a_checkpoints_weights_with_a_new_optimiser(hybrid, tied, tmp_path):
    trunk = Job(tmp_path / "trunk", hybrid, EXAMPLES).train("aa")
    spec = {"checkpoint": str(trunk.out / "checkpoints/step-000001")}
    examples = make_examples([90, 99], seed=1)
    branch = Job(tmp_path / "branch", hybrid, examples, examples, model_spec=spec).train()
    from_model = Job(tmp_path / "model", trunk.out / "model", examples, examples).train()
    assert branch.metrics("eval_loss", 0)[0] == pytest.approx(
        mean_loss(load_model(trunk.out / "model"), examples), rel=1e-5
    )
    assert_identical(branch.state(), from_model.state())

    for source, sections in ((tied, {}), (hybrid, {"lora": {}})):
        failure = Job(tmp_path, source, examples, model_spec=spec, **sections).ask(plan={}).fail()
        assert failure["field"] == "model.checkpoint" and "other weights" in failure["message"]
    shutil.rmtree(trunk.out)
    assert branch.change(training={"epochs": 2}).train().metrics("step") == [1, 2, 3, 4]


def test_field_that_only_one_side_has_is_a_difference(hybrid, tmp_path):
    job = Job(tmp_path, hybrid, EXAMPLES, optimizer={"weight_decay": 0.1}).train()
    identity = json.loads((job.out / "temper.json").read_text())["identity"]
    assert identity["optimizer.weight_decay"] == "0.1" and "optimizer.warmup_ratio" not in identity
    for optimizer in ({"weight_decay": 0}, {"weight_decay": 0.1, "warmup_ratio": 0.5}):
        failure = job.change(optimizer=optimizer).ask(plan={}).fail()
        assert failure["field"] == f"optimizer.{list(optimizer)[-1]}"


def test_early_stopping_may_be_turned_on_later(hybrid, tmp_path):
    job = Job(tmp_path, hybrid, EXAMPLES, EXAMPLES).train()
    job.change(training={"epochs": 2, "early_stop_patience": 5}).train()
    assert job.run.events["started"][0]["resumed_step"] == 2
