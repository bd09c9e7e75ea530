import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support.long_reference import loss_and_gradients
from tests.support.models import REAL_HEADS, load_model, make_examples, make_model
from tests.support.packing import steps_of
from tests.support.ranks import Job, gradients_job, own_host
from tests.support.reference import (
    assert_close,
    assert_identical,
    make_adapter,
    mean_loss,
    relative_errors,
    train_reference,
)

pytestmark = pytest.mark.gpu

GPU = {"device": "DEVICE_CUDA"}
EXAMPLES = make_examples([1000, 900, 700, 513, 400, 300, 130, 65, 64, 63, 4, 3, 2, 800, 600])
ROWS = {"tokens_per_micro_batch": 1024}
EXACT = {**ROWS, "deterministic": True}
# A model this small would stay gathered, and never share a buffer.
TAKE_TURNS = {"keeps_gathered": False}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
PLAIN = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.02}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16, **REAL_HEADS)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", REAL_HEADS),
        ("qwen3", PLAIN | {"head_dim": 128}),
        ("qwen2", PLAIN),
        ("qwen2", PLAIN | {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("qwen3_5", REAL_HEADS | {"rope_parameters": YARN}),
        ("mistral", PLAIN | {"head_dim": 128}),
        ("llama", PLAIN | {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_loss_and_gradients_match_transformers(family, settings, tmp_path):
    model = make_model(tmp_path / "model", family, torch.bfloat16, **settings)
    job = gradients_job(tmp_path, model, EXAMPLES, EXAMPLES, resources=GPU, training=ROWS).train()
    expected = train_reference(model, [EXAMPLES], job.spec["optimizer"])
    gradients = job.state("first_moments")
    print("largest error:", max(relative_errors(gradients, expected.first_gradients).values()))
    assert job.metrics("loss") == pytest.approx(expected.losses, rel=1e-3)
    # Through three layers, each of whose kernels may be 2% off.
    assert_close(gradients, expected.first_gradients, 0.05)
    reloaded = mean_loss(load_model(job.out / "model"), EXAMPLES)
    assert job.metrics("eval_loss") == pytest.approx([reloaded], rel=1e-3)


@pytest.mark.parametrize(("rank", "targets"), [(16, None), (3, ["in_proj_a", "v_proj", "lm_head"])])
def test_lora_gradients_match_peft(rank, targets, model, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", model, targets, r=rank)
    spec = {"adapter": str(adapter)}
    job = gradients_job(tmp_path, model, EXAMPLES, model_spec=spec, resources=GPU, training=ROWS)
    expected = train_reference(model, [EXAMPLES], job.spec["optimizer"], adapter=adapter)
    assert job.train().metrics("loss") == pytest.approx(expected.losses, rel=1e-3)
    assert_close(job.state("first_moments"), expected.first_gradients, 0.05)


def test_one_example_of_32768_tokens_and_hundreds_of_16(tmp_path):
    sizes = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = make_model(tmp_path / "model", dtype=torch.bfloat16, **REAL_HEADS | sizes)
    short = make_examples([16] * 8)
    for examples, copies in (make_examples([32768]), 1), (short, 64):
        training = {"tokens_per_micro_batch": copies * sum(len(e["labels"]) for e in examples)}
        job = gradients_job(
            tmp_path / str(copies), model, examples * copies, resources=GPU, training=training
        )
        loss, gradients = loss_and_gradients(model, examples)
        assert job.train().metrics("loss") == pytest.approx([loss], rel=1e-3)
        assert_close(job.state("first_moments"), {n: g.cpu() for n, g in gradients.items()}, 0.05)


@pytest.mark.parametrize(("hosts", "group"), [("aa", 2), ("aaaa", 4), ("aabb", 2)])
def test_nccl_ranks_match_one_rank(hosts, group, model, tmp_path):
    def job(name):
        return gradients_job(tmp_path / name, model, EXAMPLES, resources=GPU, training=EXACT)

    one, many = job("one").train(), job("many").train(hosts, diagnostics=TAKE_TURNS, env=own_host)
    [started] = many.run.events["started"]
    errors = relative_errors(many.state("first_moments"), one.state("first_moments"))
    print(started["transport"], "largest error:", max(errors.values()))
    assert started["memory"]["shard_group"] == group
    assert started["transport"]["name"] == "NCCL NET/Socket"
    assert "plain sockets" in many.run.events["warning"][-1]
    assert many.metrics("loss") == pytest.approx(one.metrics("loss"), rel=1e-5)
    assert_close(many.state("first_moments"), one.state("first_moments"), 1e-3)


DELAYS = [{"compute_delay_microseconds": 3000}, {"communication_delay_microseconds": 3000}]


def test_delays_in_either_stream_change_no_bit(model, tmp_path):
    training = EXACT | {"micro_batches_per_step": 4, "max_steps": 2}
    plain, *delayed = (
        Job(tmp_path / str(i), model, EXAMPLES, resources=GPU, training=training)
        .train("aa", diagnostics=delays | TAKE_TURNS, env=own_host)
        .state("first_moments")
        for i, delays in enumerate([{}, *DELAYS])
    )
    for state in delayed:
        assert_identical(state, plain)


@pytest.mark.parametrize("precision", ["BF16", "FP8"])
def test_delays_and_recomputation_change_no_bit_of_a_rehearsal(precision, model, tmp_path):
    """Local copies are far quicker than NCCL over sockets, so the streams race differently."""

    def rehearse(diagnostics, recompute="RECOMPUTE_NONE"):
        training = EXACT | {"micro_batches_per_step": 8, "recompute": recompute}
        training["precision"] = f"PRECISION_{precision}"
        job = Job(tmp_path, model, EXAMPLES, resources=GPU | {"ranks": 4}, training=training)
        run = job.ask(rehearse={"steps": 2}, diagnostics=TAKE_TURNS | diagnostics).succeed()
        return [(step["loss"], step["grad_norm"]) for step in run.events["step"]]

    plain = rehearse({})
    assert [rehearse(delays) for delays in DELAYS] == [plain, plain]
    # A rehearsed gather of FP8 transposes makes them up, and a layer that recomputes needs none.
    choices = {"keeps_gathered": precision == "FP8"}
    assert rehearse(choices, "RECOMPUTE_ALL") == rehearse(choices)


def test_collectives_overlap_compute_and_nothing_is_allocated(model, tmp_path):
    # Later packs hold far more examples than the first step can have seen.
    examples = EXAMPLES + make_examples([2] * 600)
    training = ROWS | {"micro_batches_per_step": 2, "max_steps": 4}
    job = Job(tmp_path, model, examples, resources=GPU, training=training)
    trace = tmp_path / "trace.json"
    traced = {"first_traced_step": 2, "last_traced_step": 4, "trace_path": str(trace)}
    job.train("aa", diagnostics=[traced | TAKE_TURNS, TAKE_TURNS], env=own_host)

    events = json.loads(trace.read_text())["traceEvents"]
    calls = [e["name"] for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver")]
    assert not [c for c in calls if "alloc" in c.lower() or "MemCreate" in c]
    assert calls.count("cudaStreamSynchronize") == 3
    kernels = [e for e in events if e.get("cat") == "kernel"]
    compute = [e for e in kernels if "nccl" not in e["name"]]
    for name in ("AllGather", "ReduceScatter"):
        collectives = [e for e in kernels if name in e["name"]]
        overlapping = [
            c
            for c in collectives
            if any(k["ts"] < c["ts"] + c["dur"] and c["ts"] < k["ts"] + k["dur"] for k in compute)
        ]
        print(f"{name}: {len(overlapping)} of {len(collectives)} overlap compute")
        assert overlapping


def prepare_chats(model, files, cache):
    spec = {
        "model": {"source": str(model)},
        "data": {"train": files, "max_length": 2048, "bad_rows": "BAD_ROWS_DROP"},
    }
    request = json.dumps({"spec": spec, "cache_dir": str(cache)})
    output = subprocess.check_output([sys.executable, "-m", "prepare"], input=request, text=True)
    shards = Path(json.loads(output.splitlines()[-1])["inputs"]["train"]["dir"])
    ends = np.fromfile(shards / "offsets.bin", "<i8")[1:-1]
    ids, labels = (
        np.split(np.fromfile(shards / f"{n}.bin", "<i4"), ends) for n in ("ids", "labels")
    )
    return [
        {"input_ids": i.tolist(), "labels": t.tolist()} for i, t in zip(ids, labels, strict=True)
    ]


@pytest.mark.skipif("TEMPER_TEST_CHATS" not in os.environ, reason="needs TEMPER_TEST_CHATS")
def test_fifty_steps_on_real_chats_follow_transformers(tmp_path):
    name = os.environ.get("TEMPER_TEST_TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 512,
        "intermediate_size": 1536,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    }
    model = make_model(tmp_path / "model", dtype=torch.bfloat16, **REAL_HEADS | sizes)
    tokenizer.save_pretrained(model)
    examples = prepare_chats(model, [os.environ["TEMPER_TEST_CHATS"]], tmp_path / "cache")

    training = {
        "tokens_per_micro_batch": 2048,
        "micro_batches_per_step": 2,
        "epochs": 50,
        "max_steps": 50,
    }
    optimizer = {"learning_rate": 5e-4, "warmup_steps": 5, "epsilon": 1e-8, "weight_decay": 0.1}
    job = Job(tmp_path, model, examples, resources=GPU, training=training, optimizer=optimizer)
    losses = job.train().metrics("loss")
    expected = train_reference(model, steps_of(examples, training), job.spec["optimizer"], "cuda")
    gap = max(abs(a / b - 1) for a, b in zip(losses, expected.losses, strict=True))
    print(f"{len(examples)} chats; loss {losses[0]:.3f} to {losses[-1]:.3f}; largest gap {gap:.3%}")
    assert len(losses) == 50
    assert gap <= 0.01
    assert expected.losses[-1] <= 0.7 * expected.losses[0]
