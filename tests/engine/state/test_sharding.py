import pytest

from tests.support.models import load_model, make_examples
from tests.support.ranks import Job, gradients_job
from tests.support.reference import (
    assert_close,
    assert_identical,
    count_targets,
    mean_loss,
    train_reference,
)

# Seven packs: in steps of five, an epoch's last has fewer packs than most jobs here have ranks.
EXAMPLES = make_examples([150, 140, 130, 120, 110, 100, 90, 9, 18, 27, 36])
TRAINING = {"epochs": 3, "micro_batches_per_step": 5}
OPTIMIZER = {"weight_decay": 0.1}


@pytest.fixture(scope="module")
def alone(hybrid, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    job = Job(folder, hybrid, EXAMPLES, training=TRAINING, optimizer=OPTIMIZER).train()
    assert job.metrics("epoch") == [1, 1, 2, 2, 3, 3]
    return job


@pytest.mark.parametrize(
    ("hosts", "group"),
    [("aa", 2), ("aaa", 3), ("aaaa", 4), ("ab", 1), ("aab", 1), ("aabb", 2)],
)
def test_rank_count_does_not_change_the_result(hosts, group, alone, hybrid, tmp_path):
    job = Job(tmp_path, hybrid, EXAMPLES, training=TRAINING, optimizer=OPTIMIZER).train(hosts)
    [started] = job.run.events["started"]
    assert started["memory"]["shard_group"] == group
    assert started["transport"]["name"] == "TCP store"
    assert started["transport"]["gather_bytes_per_second"] > 0
    assert job.metrics("tokens") == alone.metrics("tokens")
    assert job.metrics("loss") == pytest.approx(alone.metrics("loss"), rel=1e-4)
    assert job.metrics("grad_norm") == pytest.approx(alone.metrics("grad_norm"), rel=1e-4)
    assert_close(job.state(), alone.state())


def test_ranks_with_0_3_and_300_targets(hybrid, tmp_path):
    few, many = make_examples([200, 301])
    few["labels"] = [-100] * 197 + few["input_ids"][197:]
    many["labels"] = [-100, *many["input_ids"][1:]]
    training = {"tokens_per_micro_batch": 320, "micro_batches_per_step": 3, "epochs": 3}
    job = Job(tmp_path, hybrid, [few, many], training=training).train("aaa")
    expected = train_reference(hybrid, [[few, many]] * 3, job.spec["optimizer"])
    assert job.metrics("supervised_tokens") == [303] * 3
    assert job.metrics("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert job.metrics("grad_norm") == pytest.approx(expected.grad_norms, rel=1e-4)
    assert_close(job.state(), expected.weights)


def test_tied_gradient_sums_both_uses_and_the_export_reloads(tied, tmp_path):
    job = gradients_job(tmp_path, tied, EXAMPLES, eval_examples=EXAMPLES).train("aa")
    expected = train_reference(tied, [EXAMPLES], job.spec["optimizer"])
    assert_close(job.state("first_moments"), expected.first_gradients)
    reloaded = load_model(job.out / "model")
    assert reloaded.lm_head.weight is reloaded.model.embed_tokens.weight
    assert job.metrics("eval_loss") == pytest.approx([mean_loss(reloaded, EXAMPLES)], rel=1e-5)


def test_three_training_packs_and_one_evaluation_pack_on_two_ranks(hybrid, tmp_path):
    examples, held_out = make_examples([100, 110, 120]), make_examples([50, 60], seed=1)
    job = Job(tmp_path, hybrid, examples, held_out).train("aa")
    assert len(job.metrics("step")) == 2
    assert sum(job.metrics("tokens")) == 330
    assert sum(job.metrics("supervised_tokens")) == count_targets(examples)
    expected = mean_loss(load_model(job.out / "model"), held_out)
    assert job.metrics("eval_loss") == [None, pytest.approx(expected, rel=1e-5)]


def test_recomputation_under_a_memory_limit_changes_no_bit(hybrid, tmp_path):
    def job(name, recompute, **resources):
        sections = {"training": {"recompute": recompute}, "resources": {"ranks": 2, **resources}}
        return gradients_job(tmp_path / name, hybrid, EXAMPLES, **sections)

    kept = job("none", "RECOMPUTE_NONE").train("aa")
    plan = job("plan", "RECOMPUTE_AUTO").plan()
    limit = (int(plan["min_memory_bytes"]) + int(plan["memory"]["total_bytes"])) // 2
    some = job("some", "RECOMPUTE_AUTO", memory_gib=limit / 2**30).train("aa")
    memory = some.run.events["started"][0]["memory"]
    assert int(memory["total_bytes"]) <= limit
    assert 0 < sum(memory["recomputed_layers"].values()) < 3 * 8
    assert_identical(some.state("first_moments"), kept.state("first_moments"))


def test_random_weights_are_the_same_on_any_number_of_ranks(hybrid, tmp_path):
    sections = {"model_spec": {"random_init": True}, "optimizer": {"learning_rate": 0}}
    one = gradients_job(tmp_path / "one", hybrid, EXAMPLES, **sections).train()
    three = gradients_job(tmp_path / "three", hybrid, EXAMPLES, **sections).train("aaa")
    assert_identical(three.state(), one.state())
    model = load_model(three.out / "model")
    assert model.lm_head.weight.std().item() == pytest.approx(0.1, rel=0.05)
    assert one.metrics("loss") == pytest.approx([mean_loss(model, EXAMPLES)], rel=1e-5)


def test_rehearsal_holds_one_ranks_share_and_writes_nothing(hybrid, tmp_path):
    job = Job(tmp_path, hybrid, EXAMPLES, resources={"ranks": 4})
    [rehearsal] = job.ask(rehearse={"steps": 3}).succeed().events["rehearsal"]
    assert rehearsal["memory"]["pools"] == job.plan()["memory"]["pools"]
    assert rehearsal["memory"]["shard_group"] == 4
    timed = rehearsal["steps"][-3:]
    rate = sum(int(step["tokens"]) for step in timed) / sum(step["seconds"] for step in timed)
    assert rehearsal["tokens_per_second"] == pytest.approx(rate)
    assert all(step["loss"] > 0 and step["grad_norm"] > 0 for step in timed)
    assert not job.out.exists()
