import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import load_model, make_examples, make_model
from tests.support.ranks import Job
from tests.support.reference import assert_identical

EXAMPLES = make_examples([100, 110, 120])


def stored(folder):
    """Every tensor's file, type, shape and bytes."""
    return {
        name: (path.name, t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes())
        for path in folder.glob("*.safetensors")
        for name, t in load_file(path).items()
    }


@pytest.mark.parametrize(
    ("dtype", "precision", "hosts"),
    [(torch.bfloat16, "PRECISION_FP32", "aaa"), (torch.float16, "PRECISION_BF16", "a")],
)
def test_learning_rate_0_returns_every_source_tensor(dtype, precision, hosts, tmp_path):
    source = make_model(tmp_path / "source", "qwen3_5", dtype, shard="50KB")
    index = json.loads((source / "model.safetensors.index.json").read_text())
    # As published: some tensors are fp32, and there is a part that transformers does not load.
    decay = "model.language_model.layers.0.linear_attn.A_log"
    path = source / index["weight_map"][decay]
    extra = {"mtp.fc.weight": torch.randn(3, 5).to(dtype), "mtp.steps": torch.arange(3)}
    save_file(load_file(path) | extra | {decay: -torch.rand(6)}, path, {"format": "pt"})
    index["weight_map"] |= dict.fromkeys(extra, path.name)
    (source / "model.safetensors.index.json").write_text(json.dumps(index))

    job = Job(tmp_path, source, EXAMPLES, training={"precision": precision})
    job.change(optimizer={"learning_rate": 0}).train(hosts)
    assert any(".visual." in name for name in stored(source))
    assert stored(job.out / "model") == stored(source)
    exported = json.loads((job.out / "model/model.safetensors.index.json").read_text())
    assert exported["weight_map"] == index["weight_map"]


def test_other_files_come_along_and_stale_weights_do_not(tmp_path):
    source = make_model(tmp_path / "source", "qwen3")
    stale = ("model.gguf", "weights.npz", "64-8bits.tflite", "model.onnx.data")
    for name in ("preprocessor_config.json", "README.md", "chat_template.jinja", *stale):
        (source / name).write_text(f"source's {name}")
    (tmp_path / "overlay").mkdir()
    (tmp_path / "overlay/chat_template.jinja").write_text("trained")
    job = Job(tmp_path, source, EXAMPLES)
    job.inputs["export_overlay_dir"] = str(tmp_path / "overlay")

    model = job.train().out / "model"
    assert (model / "preprocessor_config.json").read_text() == "source's preprocessor_config.json"
    assert (model / "README.source.md").read_text() == "source's README.md"
    assert (model / "chat_template.jinja").read_text() == "trained"
    assert not [name for name in stale if (model / name).exists()]
    assert f"vllm serve {model}" in (model / "README.md").read_text()
    assert '"learning_rate": 0.001' in (model / "README.md").read_text()


def test_stored_copy_of_a_tied_head_is_trained_too(tmp_path):
    source = make_model(tmp_path / "source", "qwen3")
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    exported = load_file(Job(tmp_path, source, EXAMPLES).train().out / "model/model.safetensors")
    assert torch.equal(exported["lm_head.weight"], exported["model.embed_tokens.weight"])
    assert not torch.equal(exported["lm_head.weight"], tensors["lm_head.weight"])


def test_export_turns_a_checkpoint_into_a_model(hybrid, tied, tmp_path):
    job = Job(tmp_path, hybrid, EXAMPLES, output={"checkpoint_every_steps": 1}).train("aa")
    job.ask(export_model={"step": 1}).succeed()
    model = load_model(job.out / "model-step-1")
    assert_identical({n: p.flatten() for n, p in model.named_parameters()}, job.state(step=1))

    assert "exists already" in job.ask(export_model={"step": 1}).fail()["message"]
    assert "step 9; it has 2, 1" in job.ask(export_model={"step": 9}).fail()["message"]
    job.inputs["model_dir"] = str(tied)
    assert job.ask(export_model={"step": 2}).fail()["field"] == "model.source"
