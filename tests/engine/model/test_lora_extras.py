"""LoRA's dropout, modules that are trained whole, and tokens' rows."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.models import VOCAB, load_model, make_examples, make_model
from tests.support.ranks import Job, gradients_job
from tests.support.reference import (
    assert_close,
    assert_identical,
    make_adapter,
    mean_loss,
    relative_errors,
    summed_loss,
)

EXAMPLES = make_examples([70, 5, 64, 65, 3, 90, 41])
STEPS = {"epochs": 3, "micro_batches_per_step": 2}
FAST = {"learning_rate": 1e-2}


def peft_loss(source, adapter, examples, rows=None):
    model = load_model(source)
    if rows:
        model.resize_token_embeddings(rows)
    return mean_loss(peft.PeftModel.from_pretrained(model, adapter).eval(), examples)


@pytest.mark.parametrize(
    ("family", "modules", "hosts"),
    [
        ("qwen3_5", ["embed_tokens", "lm_head", "input_layernorm"], "a"),
        ("qwen3_5_text", ["layers.1.mlp", "k_proj", "layers.0.linear_attn"], "aa"),
        ("qwen3", ["lm_head"], "aa"),
    ],
)
def test_trained_modules_have_pefts_gradients_and_load_in_peft(family, modules, hosts, tmp_path):
    source = make_model(tmp_path / "source", family)
    lora = {"rank": 4, "train_modules": modules, "merge": True}
    sections = {"lora": lora, "optimizer": FAST, "resources": {"shard_group": len(hosts)}}
    job = gradients_job(tmp_path, source, EXAMPLES, EXAMPLES, **sections).train(hosts)

    # A new adapter adds nothing, so these modules' gradients are the plain model's.
    model = load_model(source)
    sum(summed_loss(model, example) for example in EXAMPLES).backward()
    targets = job.metrics("supervised_tokens")[0]
    ends = [*modules, "embed_tokens"] if family == "qwen3" else modules
    expected = {
        name: p.grad / targets
        for name, p in model.named_parameters()
        if any(f"{end}." in name for end in ends)
    }
    gradients = {name: g for name, g in job.state("first_moments").items() if "lora_" not in name}
    assert_close(gradients, expected)

    [last] = job.metrics("eval_loss")
    assert peft_loss(source, job.out / "adapter", EXAMPLES) == pytest.approx(last, rel=1e-5)
    assert mean_loss(load_model(job.out / "model"), EXAMPLES) == pytest.approx(last, rel=1e-5)
    after = Job(
        tmp_path / "after",
        source,
        EXAMPLES,
        EXAMPLES,
        model_spec={"adapter": str(job.out / "adapter")},
    )
    assert after.train().metrics("eval_loss", 0)[0] == pytest.approx(last, rel=1e-5)


def with_tokens(job, trained, added=(), size=0):
    job.inputs |= {
        "trained_token_ids": trained,
        "new_token_ids": list(added),
        "vocabulary_size": size,
    }
    return job


@pytest.mark.parametrize(("family", "hosts"), [("qwen2", "aa"), ("qwen3", "a")])
def test_new_tokens_rows_start_as_the_mean_and_are_trained(family, hosts, tmp_path):
    source = make_model(tmp_path / "source", family)
    size, ids = VOCAB + 2, [7, VOCAB, VOCAB + 1]
    examples = make_examples([90, 80, 150], vocab=size)
    examples[0] = {"input_ids": ids * 4, "labels": [-100, *(ids * 4)[1:]]}
    model = load_model(source)
    model.resize_token_embeddings(size)
    with torch.no_grad():
        for table in (model.get_input_embeddings().weight, model.lm_head.weight):
            table[VOCAB:] = table[:VOCAB].mean(0)
    sum(summed_loss(model, example) for example in examples).backward()

    def train(name, **sections):
        resources = {"shard_group": len(hosts)}
        job = gradients_job(
            tmp_path / name,
            source,
            examples,
            examples,
            optimizer=FAST,
            resources=resources,
            **sections,
        )
        first, last = with_tokens(job, ids, ids[1:], size).train(hosts).metrics("eval_loss", 0)
        assert first == pytest.approx(mean_loss(model, examples), rel=1e-5)
        assert mean_loss(load_model(job.out / "model"), examples) == pytest.approx(last, rel=1e-5)
        return job, last

    train("full")
    job, last = train("lora", lora={"rank": 2, "merge": True})
    targets = job.metrics("supervised_tokens")[0]
    rows = "token_adapter.trainable_tokens_delta"
    expected = {
        "base_model.model." + name.replace("weight", rows): p.grad[ids] / targets
        for name, p in model.named_parameters()
        if "embed_tokens" in name or "lm_head" in name
    }
    assert_close(
        {n: g for n, g in job.state("first_moments").items() if "lora_" not in n}, expected
    )
    assert peft_loss(source, job.out / "adapter", examples, size) == pytest.approx(last, rel=1e-5)

    after = Job(
        tmp_path / "after",
        source,
        examples,
        examples,
        model_spec={"adapter": str(job.out / "adapter")},
    )
    assert after.train().metrics("eval_loss", 0)[0] == pytest.approx(last, rel=1e-5)
    job.inputs = {"model_dir": str(source)}
    [finished] = job.ask(export_model={}).succeed().events["finished"]
    assert_identical(
        *(load_file(f"{at}/model.safetensors") for at in (finished["model_dir"], job.out / "model"))
    )


def test_dropout_depends_on_the_seed_and_not_on_the_plan(hybrid, tmp_path):
    targets = ["in_proj_qkv", "q_proj", "up_proj", "down_proj", "lm_head"]
    spec = {"adapter": str(make_adapter(tmp_path / "adapter", hybrid, targets))}

    def train(name, rate=0.25, hosts="a", diagnostics=None, **training):
        sections = {"model_spec": spec, "lora": {"dropout": rate}, "training": training}
        job = gradients_job(tmp_path / name, hybrid, EXAMPLES, EXAMPLES, **sections)
        return job.train(hosts, diagnostics=diagnostics)

    none, one = train("none", 0), train("one")
    cut = train("cut", 0.25, "aa", {"row_tokens": 96, "tile_tokens": 40}, recompute="RECOMPUTE_ALL")
    assert_close(cut.state("first_moments"), one.state("first_moments"))
    assert one.metrics("eval_loss", 0)[0] == none.metrics("eval_loss", 0)[0]
    for other in (none, train("seed", seed=1)):
        assert (
            min(relative_errors(other.state("first_moments"), one.state("first_moments")).values())
            > 0.05
        )
    assert json.loads((one.out / "adapter/adapter_config.json").read_text())["lora_dropout"] == 0.25


def test_dropouts_gradient_is_that_of_its_own_loss(hybrid, tmp_path):
    """Both jobs' first steps draw the same masks, and the second starts a small step downhill."""
    spec = {"adapter": str(make_adapter(tmp_path / "adapter", hybrid))}
    sections = {"lora": {"dropout": 0.5}, "optimizer": {"learning_rate": 1e-4, "epsilon": 1e-3}}
    first = gradients_job(tmp_path / "first", hybrid, EXAMPLES, model_spec=spec, **sections).train()
    moved = {"adapter": str(first.out / "adapter")}
    second = gradients_job(
        tmp_path / "second", hybrid, EXAMPLES, model_spec=moved, **sections
    ).train()
    before = load_file(tmp_path / "adapter/adapter_model.safetensors")
    after, gradients = first.state(), first.state("first_moments")
    slope = sum(
        (after[n] - before[n].flatten()).double() @ g.double() for n, g in gradients.items()
    )
    assert second.metrics("loss")[0] - first.metrics("loss")[0] == pytest.approx(
        slope.item(), rel=0.03
    )


def test_adapter_made_on_the_text_only_class_trains_further(tmp_path):
    source = make_model(tmp_path / "source", "qwen3_5")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, target_modules=["in_proj_qkv", "down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(source), config)
    model.save_pretrained(tmp_path / "adapter")
    job = Job(
        tmp_path, source, EXAMPLES, EXAMPLES, model_spec={"adapter": str(tmp_path / "adapter")}
    )
    assert job.train().metrics("eval_loss", 0)[0] == pytest.approx(
        mean_loss(model, EXAMPLES), rel=1e-5
    )
    readme = (job.out / "adapter/README.md").read_text()
    assert "--max-lora-rank 8 " in readme and "SGLang" not in readme
