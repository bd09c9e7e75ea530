"""Training with transformers and torch.optim, each example alone."""

from dataclasses import dataclass, field

import peft
import torch
import transformers

from tests.support.models import load_model


def make_adapter(folder, source, targets=None, **settings):
    """PEFT's own adapter, with B random too, by default on every linear layer but the head."""
    torch.manual_seed(1)
    config = peft.LoraConfig(
        target_modules=targets or r"model\.(language_model\.)?layers\..*proj[a-z_]*",
        init_lora_weights=False,
        **{"r": 3, "lora_alpha": 5} | settings,
    )
    peft.get_peft_model(load_model(source), config).save_pretrained(folder)
    return folder


def load_adapted(source, adapter):
    return peft.PeftModel.from_pretrained(load_model(source), adapter, is_trainable=True)


def summed_loss(model, example):
    ids = torch.tensor([example["input_ids"]], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, :-1]
    targets = torch.tensor(example["labels"][1:], device=model.device, dtype=torch.long)
    return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum")


def count_targets(examples):
    return sum(label != -100 for example in examples for label in example["labels"][1:])


def mean_loss(model, examples):
    with torch.no_grad():
        return sum(summed_loss(model, e).item() for e in examples) / count_targets(examples)


@dataclass
class Reference:
    losses: list = field(default_factory=list)
    grad_norms: list = field(default_factory=list)
    learning_rates: list = field(default_factory=list)
    first_gradients: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)


def train_reference(folder, steps, optimizer, device="cpu", adapter=None):
    """`steps` lists each step's examples, and `optimizer` is a job's section of that name."""
    model = (load_adapted(folder, adapter) if adapter else load_model(folder)).to(device)
    trained = {
        name.replace(".default.", "."): p
        for name, p in model.named_parameters()
        if p.requires_grad and ".visual." not in name
    }
    adam = torch.optim.AdamW(
        [
            {"params": [p for p in trained.values() if p.dim() > 1]},
            {"params": [p for p in trained.values() if p.dim() == 1], "weight_decay": 0},
        ],
        lr=optimizer["learning_rate"],
        betas=(optimizer["beta1"], optimizer["beta2"]),
        eps=optimizer["epsilon"],
        weight_decay=optimizer.get("weight_decay", 0),
    )
    name = optimizer.get("schedule", "cosine").removeprefix("SCHEDULE_").lower()
    schedule = transformers.get_scheduler(
        name.replace("constant", "constant_with_warmup"),
        adam,
        num_warmup_steps=optimizer.get("warmup_steps", 0),
        num_training_steps=len(steps),
    )
    result = Reference()
    for examples in steps:
        targets, total = count_targets(examples), 0.0
        for example in examples:
            loss = summed_loss(model, example) / targets
            loss.backward()
            total += loss.item()
        if not result.losses:
            result.first_gradients = {name: p.grad.cpu().clone() for name, p in trained.items()}
        limit = optimizer["max_grad_norm"] or float("inf")
        result.grad_norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), limit).item())
        result.losses.append(total)
        result.learning_rates.append(schedule.get_last_lr()[0])
        adam.step()
        adam.zero_grad()
        schedule.step()
    result.weights = {name: p.detach().cpu() for name, p in trained.items()}
    return result


def relative_errors(actual, expected):
    assert actual.keys() == expected.keys()
    return {
        name: ((actual[name].double().flatten() - e.double().flatten()).norm() / e.norm()).item()
        for name, e in expected.items()
    }


def assert_close(actual, expected, tolerance=1e-4):
    errors = relative_errors(actual, expected)
    wrong = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not wrong, wrong


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    assert not [name for name in expected if not torch.equal(actual[name], expected[name])]
