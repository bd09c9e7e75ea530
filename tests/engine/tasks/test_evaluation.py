import pytest

from tests.support.models import load_model, make_examples, make_model
from tests.support.ranks import Job
from tests.support.reference import assert_identical, mean_loss

EXAMPLES = make_examples([70, 5, 64, 65, 90])
HELD_OUT = make_examples([150, 9, 77, 3, 140], seed=1)
# Random tokens can only be learnt by heart, so the held-out loss soon turns upwards.
OVERFIT = {
    "training": {"epochs": 12, "micro_batches_per_step": 2, "eval_every_steps": 1},
    "optimizer": {"learning_rate": 2e-3, "schedule": "SCHEDULE_CONSTANT"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), "llama")


def test_evaluation_equals_transformers_and_changes_no_bit(model, tmp_path):
    training = {"epochs": 3, "micro_batches_per_step": 1, "eval_every_steps": 4}
    plain = Job(tmp_path / "plain", model, EXAMPLES, training=training).train()
    job = Job(tmp_path / "job", model, EXAMPLES, HELD_OUT, training=training).train()
    assert_identical(job.state(), plain.state())

    losses = {
        s: x for s, x in zip(job.metrics("step", 0), job.metrics("eval_loss", 0), strict=True) if x
    }
    assert list(losses) == [0, 4, 6]
    assert losses[0] == pytest.approx(mean_loss(load_model(model), HELD_OUT), rel=1e-5)
    assert losses[6] == pytest.approx(mean_loss(load_model(job.out / "model"), HELD_OUT), rel=1e-5)
    assert job.run.events["initial_eval_loss"] == [losses[0]]


def test_best_checkpoint_is_kept_and_exported_across_a_resume(model, tmp_path):
    output = {"keep_best": True, "keep_checkpoints": 1}
    job = Job(tmp_path, model, EXAMPLES, HELD_OUT, output=output, **OVERFIT)
    run = job.start(diagnostics={"data_delay_microseconds": 20_000}).until_step(8)
    run.send(0, {"pause": {}})
    paused = run.succeed().events["finished"][0]["step"]
    losses = job.train("aa").metrics("eval_loss", 0)
    best = losses.index(min(losses[1:]))
    assert 0 < best < paused < 12
    assert job.checkpoints() == [f"step-{best:06}", "step-000012"]
    assert job.run.events["finished"][0]["exported_step"] == best
    exported = mean_loss(load_model(job.out / "model"), HELD_OUT)
    assert exported == pytest.approx(losses[best], rel=1e-5)


def test_job_stops_when_the_loss_no_longer_improves(model, tmp_path):
    job = Job(tmp_path, model, EXAMPLES, HELD_OUT, **OVERFIT)
    losses = job.change(training={"early_stop_patience": 3}).train("aa").metrics("eval_loss", 0)
    [finished] = job.run.events["finished"]
    assert finished["stopped_early"] and not finished["paused"]
    assert finished["step"] == len(losses) - 1 == losses.index(min(losses[1:])) + 3 < 12
    assert (job.out / "model").is_dir()


@pytest.mark.parametrize(
    ("section", "field"), [("output", "keep_best"), ("training", "early_stop_patience")]
)
def test_choosing_by_loss_needs_evaluation_data(section, field, model, tmp_path):
    value = True if field == "keep_best" else 2
    failure = Job(tmp_path, model, EXAMPLES, **{section: {field: value}}).ask(plan={}).fail()
    assert failure["field"] == f"{section}.{field}" and "data.eval" in failure["message"]


def test_default_is_to_evaluate_at_each_epochs_end(model, tmp_path):
    training = {"epochs": 2, "micro_batches_per_step": 1}
    job = Job(tmp_path, model, EXAMPLES, HELD_OUT, training=training).train()
    assert job.metrics("epoch") == [1, 1, 2, 2]
    assert [loss is not None for loss in job.metrics("eval_loss")] == [False, True, False, True]
