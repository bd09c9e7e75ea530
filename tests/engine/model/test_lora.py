import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support.models import load_model, make_examples, make_model
from tests.support.packing import steps_of
from tests.support.ranks import Job, gradients_job
from tests.support.reference import (
    assert_close,
    assert_identical,
    load_adapted,
    make_adapter,
    mean_loss,
    train_reference,
)

EXAMPLES = make_examples([70, 5, 64, 65, 3, 90, 41, 120, 2, 33])
HELD_OUT = make_examples([50, 9, 77], seed=1)
STEPS = {"epochs": 5, "max_steps": 10, "micro_batches_per_step": 2}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("source") / "tiny", "qwen3_5")


@pytest.fixture(scope="module")
def adapter(source):
    return make_adapter(source.parent / "adapter", source)


@pytest.mark.parametrize(
    ("family", "settings", "targets", "hosts", "resources"),
    [
        ("qwen3_5", {}, None, "a", {}),
        ("qwen3_5", {}, None, "ab", {}),
        (
            "qwen3_5_text",
            {},
            ["in_proj_z", "in_proj_a", "v_proj", "lm_head"],
            "aa",
            {"shard_group": 2},
        ),
        ("qwen3", {}, ["layers.1.mlp.up_proj", "down_proj", "lm_head"], "a", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, None, "a", {}),
    ],
)
def test_loss_and_gradients_match_peft(family, settings, targets, hosts, resources, tmp_path):
    source = make_model(tmp_path / "source", family, **settings)
    adapter = make_adapter(tmp_path / "adapter", source, targets)
    job = gradients_job(
        tmp_path, source, EXAMPLES, model_spec={"adapter": str(adapter)}, resources=resources
    ).train(hosts)
    expected = train_reference(source, [EXAMPLES], job.spec["optimizer"], adapter=adapter)
    assert job.metrics("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert job.metrics("grad_norm") == pytest.approx(expected.grad_norms, rel=1e-4)
    assert_close(job.state("first_moments"), expected.first_gradients)

    memory = job.run.events["started"][0]["memory"]
    trained = sum(gradient.numel() for gradient in expected.first_gradients.values())
    assert memory["shard_group"] == resources.get("shard_group", 1)
    assert int(memory["pools"]["gradient_buffers"]) == 0
    assert int(memory["pools"]["gradients"]) == pytest.approx(4 * trained, rel=0.1)
    assert int(memory["pools"]["optimizer"]) == pytest.approx(8 * trained, rel=0.1)


def test_ten_steps_with_recomputation_and_a_resume_match_peft(source, adapter, tmp_path):
    job = Job(
        tmp_path,
        source,
        EXAMPLES,
        model_spec={"adapter": str(adapter)},
        training=STEPS | {"recompute": "RECOMPUTE_ALL"},
        optimizer={"weight_decay": 0.1},
    )
    run = job.start(diagnostics={"data_delay_microseconds": 30_000}).until_step(2)
    run.send(0, {"pause": {}})
    assert run.succeed().events["finished"][0]["paused"]
    job.train("aa")
    steps = steps_of(EXAMPLES, job.spec["training"])
    expected = train_reference(source, steps, job.spec["optimizer"], adapter=adapter)
    assert job.metrics("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert_close(load_file(job.out / "adapter/adapter_model.safetensors"), expected.weights)
    assert not (job.out / "model").exists()


@pytest.mark.parametrize(
    ("family", "targets", "modules"),
    [
        ("qwen3_5", [], 23),
        ("qwen3_5_text", ["all-linear", "lm_head"], 24),
        ("qwen3", ["q_proj"], 3),
    ],
)
def test_peft_and_the_merged_model_give_the_engines_loss(family, targets, modules, tmp_path):
    source = make_model(tmp_path / "source", family, shard="100KB")
    lora = {"rank": 4, "alpha": 10, "targets": targets, "merge": True}
    optimizer = {"learning_rate": 1e-2}
    job = Job(tmp_path, source, EXAMPLES, HELD_OUT, lora=lora, training=STEPS, optimizer=optimizer)
    first, *_, last = job.train("aa").metrics("eval_loss", 0)
    assert first == pytest.approx(mean_loss(load_model(source), HELD_OUT), rel=1e-5)
    assert last != pytest.approx(first, rel=1e-3)

    loaded = peft.AutoPeftModel if family == "qwen3_5" else peft.AutoPeftModelForCausalLM
    for model in (
        load_adapted(source, job.out / "adapter"),
        loaded.from_pretrained(job.out / "adapter"),
    ):
        b = [p for name, p in model.named_parameters() if "lora_B" in name]
        assert len(b) == modules and all(p.any() for p in b)
        assert mean_loss(model, HELD_OUT) == pytest.approx(last, rel=1e-5)
    assert mean_loss(load_model(job.out / "model"), HELD_OUT) == pytest.approx(last, rel=1e-5)

    # Either result starts the next job where this one ended.
    for name, model, spec in [
        ("a", source, {"adapter": str(job.out / "adapter")}),
        ("b", job.out / "model", {}),
    ]:
        after = Job(tmp_path / name, model, EXAMPLES, HELD_OUT, model_spec=spec).train()
        assert after.metrics("eval_loss", 0)[0] == pytest.approx(last, rel=1e-5)


def test_new_adapter_is_drawn_as_peft_draws_it_on_any_ranks(source, tmp_path):
    def drawn(hosts):
        job = Job(tmp_path / hosts, source, EXAMPLES, lora={}, optimizer={"learning_rate": 0})
        return job.train(hosts).state(), job

    weights, job = drawn("a")
    assert_identical(drawn("aa")[0], weights)
    config = json.loads((job.out / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (16, 32)
    assert config["base_model_name_or_path"] == str(source)
    a = torch.cat([w for name, w in weights.items() if "up_proj.lora_A" in name])
    bound = 48**-0.5
    assert a.abs().max() <= bound and a.std() == pytest.approx(bound / 3**0.5, rel=0.05)
    assert not any(w.any() for name, w in weights.items() if "lora_B" in name)

    [finished] = job.ask(export_model={}).succeed().events["finished"]
    exported = load_file(f"{finished['adapter_dir']}/adapter_model.safetensors")
    assert_identical({name: w.flatten() for name, w in exported.items()}, weights)


@pytest.mark.parametrize(
    ("lora", "field", "words"),
    [
        (
            {"targets": ["q_proj", "qproj"]},
            "lora.targets",
            '"qproj" matches no linear layer; use in_proj_qkv, ',
        ),
        (
            {"targets": ["embed_tokens"]},
            "lora.targets",
            "down_proj, q_proj, k_proj, v_proj, o_proj, lm_head",
        ),
        ({"rank": 0}, "lora.rank", "use 1 to 1024"),
        ({"alpha": 0}, "lora.alpha", "above 0"),
    ],
)
def test_bad_settings_are_refused_with_the_choices(lora, field, words, source, tmp_path):
    failure = Job(tmp_path, source, EXAMPLES, lora=lora).ask(plan={}).fail()
    assert failure["field"] == field and words in failure["message"]


@pytest.mark.parametrize(
    ("name", "family", "settings", "config", "words"),
    [
        ("other", "qwen3_5", {}, {}, "was made for"),
        ("tiny", "llama", {}, {}, "q_proj.lora_B.weight is F32 [48,3], and this model needs"),
        (
            "tiny",
            "qwen3_5",
            {"intermediate_size": 64},
            {},
            "this model needs floats of shape [80,3]",
        ),
        ("tiny", "qwen3_5", {}, {"use_rslora": True}, "use_rslora: true"),
        ("tiny", "qwen3_5", {}, {"use_dora": True}, "use_dora: true"),
    ],
)
def test_foreign_adapter_is_refused(name, family, settings, config, words, source, tmp_path):
    other = make_model(tmp_path / name, family, **settings)
    spec = {"adapter": str(make_adapter(tmp_path / "adapter", other, **config))}
    failure = Job(tmp_path, source, EXAMPLES, model_spec=spec).ask(plan={}).fail()
    assert failure["field"] == "model.adapter" and words in failure["message"]


def test_own_adapter_is_refused_on_other_weights_and_other_settings(source, tmp_path):
    job = Job(tmp_path / "first", source, EXAMPLES, lora={"rank": 2}).train()
    spec = {"adapter": str(job.out / "adapter")}

    def refusal(model, **sections):
        return Job(tmp_path, model, EXAMPLES, **sections).ask(plan={}).fail()["message"]

    twin = make_model(tmp_path / "tiny", "qwen3_5", initializer_range=0.05)
    assert "made for another model" in refusal(twin, model_spec=spec)
    assert "lora.rank differs" in refusal(source, model_spec=spec, lora={"rank": 4})
    assert "give it as model.adapter" in refusal(job.out / "adapter")
    assert job.change(lora={"rank": 4}).ask(plan={}).fail()["field"] == "lora.rank"


def test_tied_head_cannot_be_merged(tmp_path):
    source = make_model(tmp_path / "source", "qwen3")
    job = Job(tmp_path, source, EXAMPLES, lora={"targets": ["lm_head"], "merge": True})
    assert job.ask(plan={}).fail()["field"] == "lora.merge"
