import pytest
import torch

from tests.support.models import load_model, make_examples, make_model
from tests.support.packing import steps_of
from tests.support.ranks import Job, gradients_job
from tests.support.reference import assert_close, mean_loss, train_reference

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48}
MODELS = {
    "qwen3_5_text": {"family": "qwen3_5_text"},
    "qwen3_5_multimodal": {"family": "qwen3_5", "shard": "100KB"},
    "qwen3_5_tied_biased": {
        "family": "qwen3_5_text",
        "tie_word_embeddings": True,
        "attention_bias": True,
    },
    "qwen3": {"family": "qwen3"},
    "qwen2": {"family": "qwen2"},
    # The longest example just fills the window.
    "mistral": {"family": "mistral", "sliding_window": 130},
    "qwen3_5_yarn": {"family": "qwen3_5_text", "rope_parameters": YARN | {"rope_theta": 100.0}},
    "qwen3_yarn_tuned": {
        "family": "qwen3",
        "rope_parameters": YARN
        | {
            "beta_fast": 4,
            "beta_slow": 0.5,
            "truncate": False,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
        },
    },
    "qwen2_linear": {"family": "qwen2", "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "llama3": {"family": "llama"},
    "llama_tied_biased": {
        "family": "llama",
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e5},
    },
}
EXAMPLES = make_examples([70, 5, 130, 2, 64, 33])


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp(request.param), **MODELS[request.param])


def test_loss_and_every_gradient(model, tmp_path):
    job = gradients_job(tmp_path, model, EXAMPLES).train()
    expected = train_reference(model, [EXAMPLES], job.spec["optimizer"])
    assert job.metrics("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert_close(job.state("first_moments"), expected.first_gradients)


def test_weights_after_ten_steps(model, tmp_path):
    job = Job(
        tmp_path,
        model,
        EXAMPLES,
        training={"epochs": 10, "micro_batches_per_step": 4},
        optimizer={"warmup_steps": 2, "weight_decay": 0.3},
    ).train()
    expected = train_reference(model, [EXAMPLES] * 10, job.spec["optimizer"])
    assert max(expected.grad_norms) > 1, "clipping is not exercised"
    assert job.metrics("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert job.metrics("grad_norm") == pytest.approx(expected.grad_norms, rel=1e-4)
    assert job.metrics("learning_rate") == pytest.approx(expected.learning_rates, rel=1e-9)
    exported = load_model(job.out / "model").state_dict()
    assert_close({name: exported[name] for name in expected.weights}, expected.weights)


@pytest.mark.parametrize("schedule", ["SCHEDULE_LINEAR", "SCHEDULE_CONSTANT"])
def test_schedules(schedule, hybrid, tmp_path):
    examples = make_examples([4])
    job = Job(
        tmp_path,
        hybrid,
        examples,
        training={"epochs": 9, "max_steps": 7},
        optimizer={"schedule": schedule, "warmup_steps": 3},
    ).train()
    expected = train_reference(hybrid, [examples] * 7, job.spec["optimizer"])
    assert job.metrics("learning_rate") == pytest.approx(expected.learning_rates, rel=1e-9)


def test_steps_follow_the_order_that_checkpoints_rely_on(hybrid, tmp_path):
    examples = make_examples([30, 30, 50, 50, 50, 80, 110, 7, 7, 7, 160, 99, 61])
    training = {"epochs": 2, "micro_batches_per_step": 2, "seed": 5}
    job = Job(tmp_path, hybrid, examples, training=training).train()
    steps = steps_of(examples, job.spec["training"])
    expected = train_reference(hybrid, steps, job.spec["optimizer"])
    assert job.metrics("loss") == pytest.approx(expected.losses, rel=1e-4)


def test_ragged_pack_equals_separate_runs(hybrid, tmp_path):
    examples = make_examples([1, 2, 3, 4, 63, 64, 65])
    job = gradients_job(tmp_path, hybrid, examples, training={"tokens_per_micro_batch": 256})
    assert job.plan()["packs"] == "1"
    expected = train_reference(hybrid, [examples], job.train().spec["optimizer"])
    assert job.metrics("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert_close(job.state("first_moments"), expected.first_gradients)


def test_loss_is_weighted_by_targets_not_micro_batches(hybrid, tmp_path):
    one, nine = make_examples([100, 100])
    one["labels"] = [-100] * 99 + one["input_ids"][99:]
    nine["labels"] = [-100] * 91 + nine["input_ids"][91:]
    model = load_model(hybrid)
    # The rarest token gives the lone target a loss far from the others'.
    with torch.no_grad():
        one["labels"][-1] = model(torch.tensor([one["input_ids"]])).logits[0, -2].argmin().item()
    high, low = mean_loss(model, [one]), mean_loss(model, [nine])
    assert high - low > 1

    job = gradients_job(tmp_path, hybrid, [one, nine]).train()
    assert job.metrics("loss") == pytest.approx([(high + 9 * low) / 10], rel=1e-5)
    assert job.metrics("tokens") == [200]
    assert job.metrics("supervised_tokens") == [10]
    assert job.metrics("fill") == [200 / 320]
