import pytest
import torch

from tests.support.models import REAL_HEADS, make_examples, make_model
from tests.support.ranks import Job, Run, gradients_job, own_host
from tests.support.reference import assert_close, assert_identical, make_adapter, train_reference

pytestmark = pytest.mark.gpu

GPU = {"device": "DEVICE_CUDA"}
EXAMPLES = make_examples(
    [513, 400, 300, 130, 65, 64, 63, 4, 3, 2, 600, 640, 257, 259, 500, 450, 333]
)
ROWS = {"tokens_per_micro_batch": 1024}
ALL = {"offload": "OFFLOAD_ALL"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    return make_model(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16, **REAL_HEADS | layers)


def test_self_test_passes():
    assert Run([{"check": {}}]).succeed()


@pytest.mark.parametrize(("hosts", "precision"), [("a", "BF16"), ("aa", "BF16"), ("a", "FP8")])
def test_placement_and_delays_in_either_copy_stream_change_no_bit(
    hosts, precision, model, tmp_path
):
    def train(name, training, diagnostics):
        steps = {
            "deterministic": True,
            "micro_batches_per_step": 4,
            "epochs": 2,
            "eval_every_steps": 1,
        }
        training = ROWS | steps | training | {"precision": f"PRECISION_{precision}"}
        job = Job(tmp_path / name, model, EXAMPLES, EXAMPLES[:3], resources=GPU, training=training)
        return job.train(hosts, diagnostics=diagnostics, env=own_host)

    resident = train("resident", {}, {})
    for stream in ("compute", "upload", "download"):
        offloaded = train(stream, ALL, {f"{stream}_delay_microseconds": 2000})
        assert int(offloaded.run.events["started"][0]["memory"]["host_pools"]["optimizer"]) > 0
        assert offloaded.metrics("eval_loss") == resident.metrics("eval_loss")
        for field in ("weights", "second_moments"):
            assert_identical(offloaded.state(field), resident.state(field))


@pytest.mark.parametrize(
    ("hosts", "choices", "training"),
    [
        ("a", {"row_tokens": 2048}, {}),
        ("a", {"row_tokens": 640, "tile_tokens": 256}, ALL | {"recompute": "RECOMPUTE_ALL"}),
        ("aa", {"reduces_once": True, "keeps_gathered": True, "row_tokens": 1024}, {}),
        (
            "aabb",
            {"copies_within_hosts": True, "keeps_gathered": False},
            {"reduce_in": "FLOAT_TYPE_BF16"},
        ),
    ],
)
def test_any_rows_tiles_or_sharing_match_transformers(hosts, choices, training, model, tmp_path):
    resources = GPU | {"shard_group": len(hosts)}
    job = gradients_job(tmp_path, model, EXAMPLES, resources=resources, training=ROWS | training)
    job.train(hosts, diagnostics=choices, env=own_host)
    assert job.run.events["started"][0]["memory"].items() >= choices.items()
    expected = train_reference(model, [EXAMPLES], job.spec["optimizer"])
    assert job.metrics("loss") == pytest.approx(expected.losses, rel=1e-3)
    assert_close(job.state("first_moments"), expected.first_gradients, 0.05)


def test_dropout_and_trained_rows_and_modules_match_the_cpu(model, tmp_path):
    spec = {"adapter": str(make_adapter(tmp_path / "adapter", model, r=8))}

    def train(name, resources):
        lora = {"dropout": 0.25, "train_modules": ["input_layernorm"]}
        sections = {"model_spec": spec, "lora": lora, "optimizer": {"moments": "FLOAT_TYPE_BF16"}}
        job = gradients_job(
            tmp_path / name, model, EXAMPLES, resources=resources, training=ROWS | ALL, **sections
        )
        job.inputs |= {
            "trained_token_ids": [3, 4, 77, 131],
            "new_token_ids": [131],
            "vocabulary_size": 132,
        }
        return job.train(diagnostics={"tile_tokens": 384})

    cpu, gpu = train("cpu", {}), train("gpu", GPU)
    assert gpu.metrics("loss") == pytest.approx(cpu.metrics("loss"), rel=1e-3)
    assert_close(gpu.state("first_moments"), cpu.state("first_moments"), 0.05)
