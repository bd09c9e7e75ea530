"""FP8 through the whole engine: on a GPU with its kernels, and on a CPU with their reference."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import REAL_HEADS, make_examples, make_model
from tests.support.ranks import Job, gradients_job, own_host
from tests.support.reference import assert_close, assert_identical, relative_errors, train_reference

EXAMPLES = make_examples([200, 130, 65, 64, 3, 2, 180])
FP8 = {"precision": "PRECISION_FP8", "tokens_per_micro_batch": 256, "deterministic": True}
# Rounding to E5M2 moves a value by about 5% and to E4M3 by 3%. Those of three layers add up.
GRADIENT_ERROR = 0.3
LOSS_ERROR = 0.01


@pytest.fixture(params=["CPU", pytest.param("CUDA", marks=pytest.mark.gpu)])
def device(request):
    return {"device": f"DEVICE_{request.param}"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16, **REAL_HEADS)


def changed(model, folder, change):
    folder.mkdir()
    (folder / "config.json").write_text((model / "config.json").read_text())
    weights = load_file(model / "model.safetensors")
    for name, weight in weights.items():
        change(name, weight)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def check_against_transformers(folder, model, examples, device):
    job = gradients_job(folder, model, examples, resources=device, training=FP8).train()
    expected = train_reference(model, [examples], job.spec["optimizer"])
    gradients = job.state("first_moments")
    zeros = [name for name, gradient in expected.first_gradients.items() if not gradient.any()]
    assert not any(gradients.pop(name).any() for name in zeros)
    rest = {name: expected.first_gradients[name] for name in gradients}
    # The gates' few gradients are sums that nearly cancel, so all vectors are judged as one.
    for tensors in gradients, rest:
        vectors = [name for name in sorted(tensors) if expected.first_gradients[name].dim() == 1]
        tensors["vectors"] = torch.cat([tensors.pop(name) for name in vectors])
    print("largest error:", max(relative_errors(gradients, rest).values()))
    assert job.metrics("loss") == pytest.approx(expected.losses, rel=LOSS_ERROR)
    assert_close(gradients, rest, GRADIENT_ERROR)
    return zeros


def test_gradients_follow_transformers(model, device, tmp_path):
    assert not check_against_transformers(tmp_path, model, EXAMPLES, device)


def test_ungated_attention_and_biases(device, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.02}
    model = make_model(
        tmp_path / "model", "llama", torch.bfloat16, attention_bias=True, mlp_bias=True, **sizes
    )
    assert not check_against_transformers(tmp_path, model, EXAMPLES, device)


def test_channels_a_thousand_times_larger_than_the_rest(model, device, tmp_path):
    def change(name, weight):
        """Makes one channel of each MLP large, and leaves what the model computes alone."""
        if name.endswith("up_proj.weight"):
            weight[7] *= 1000
        if name.endswith("down_proj.weight"):
            weight[:, 7] /= 1000

    check_against_transformers(
        tmp_path, changed(model, tmp_path / "model", change), EXAMPLES, device
    )


def test_tensors_of_zeros(model, device, tmp_path):
    def change(name, weight):
        if ".layers.1." in name and weight.dim() == 2:
            weight.zero_()

    zeroed = changed(model, tmp_path / "model", change)
    assert check_against_transformers(tmp_path, zeroed, EXAMPLES, device)


def test_nearly_empty_pack(model, device, tmp_path):
    check_against_transformers(tmp_path, model, make_examples([8]), device)


def test_sharding_and_recomputation_leave_the_gradients_alone(model, device, tmp_path):
    def gradients(name, hosts, **training):
        job = gradients_job(
            tmp_path / name, model, EXAMPLES, resources=device, training=FP8 | training
        )
        return job.train(hosts, env=own_host).state("first_moments")

    one = gradients("one", "a")
    assert_identical(gradients("again", "a", recompute="RECOMPUTE_ALL"), one)
    assert_close(gradients("two", "aa"), one, 1e-3)


@pytest.mark.parametrize("micro_batches", [3, 6])
def test_gathering_transposed_weights_changes_no_bit(micro_batches, device, tmp_path):
    sizes = REAL_HEADS | {"num_hidden_layers": 6, "layer_types": None}
    model = make_model(tmp_path / "model", dtype=torch.bfloat16, **sizes)
    examples = make_examples([200, 130, 165, 164, 180, 140])
    training = FP8 | {"epochs": 2, "micro_batches_per_step": micro_batches}

    def train(name, keeps_gathered):
        trace = tmp_path / f"{name}.json"
        traced = {"first_traced_step": 1, "last_traced_step": 1, "trace_path": str(trace)}
        # Three shards end within rows.
        resources = device | {"shard_group": 3}
        job = Job(
            tmp_path / name, model, examples, EXAMPLES, resources=resources, training=training
        )
        choices = {"keeps_gathered": keeps_gathered}
        job.train("aaa", diagnostics=[choices | traced, choices, choices], env=own_host)
        assert ('"transpose"' in trace.read_text()) != keeps_gathered
        return job

    kept, gathered = train("kept", True), train("gathered", False)
    assert gathered.metrics("eval_loss") == kept.metrics("eval_loss")
    assert_identical(gathered.state("first_moments"), kept.state("first_moments"))


def test_rehearsed_transposes_do_not_amplify_the_gradients(device, tmp_path):
    # Weights with the gain of the 27B's.
    sizes = REAL_HEADS | {"num_hidden_layers": 16, "layer_types": None, "initializer_range": 0.09}
    model = make_model(tmp_path / "model", dtype=torch.bfloat16, **sizes)
    training = FP8 | {"tokens_per_micro_batch": 64, "micro_batches_per_step": 32}
    examples = make_examples([30] * 200)
    job = Job(tmp_path, model, examples, resources=device | {"ranks": 32}, training=training)

    def norm(keeps_gathered):
        run = job.ask(rehearse={"steps": 1}, diagnostics={"keeps_gathered": keeps_gathered})
        return run.succeed().events["step"][0]["grad_norm"]

    assert 0.5 < norm(False) / norm(True) < 2


def test_checkpoints_move_between_precisions(model, device, tmp_path):
    training = FP8 | {"epochs": 3, "micro_batches_per_step": 3}
    job = Job(tmp_path, model, EXAMPLES, resources=device, training=training)
    for precision in "FP8", "BF16":
        job.change(training={"precision": f"PRECISION_{precision}"})
        run = job.start()
        run.send(0, {"pause": {}})
        assert run.succeed().events["finished"][0]["paused"]
    losses = job.change(training=FP8).train().metrics("loss")
    assert len(losses) == 3 and losses == sorted(losses, reverse=True) and math.isfinite(losses[0])
    assert {w.dtype for w in load_file(job.out / "model/model.safetensors").values()} == {
        torch.bfloat16
    }


def test_fp8_never_falls_back(model, tmp_path):
    failure = Job(tmp_path, model, EXAMPLES, training=FP8).ask(plan={}).fail()
    assert failure["field"] == "training.precision" and "needs a Hopper" in failure["message"]
