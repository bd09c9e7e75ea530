"""transformers' loss and gradients where whole score matrices and logits would not fit."""

import torch
import transformers
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support.models import load_model
from tests.support.reference import count_targets

BLOCK = 2048


def attend_in_blocks(module, q, k, v, mask, scaling, **_):
    def attend(start):
        end = min(start + BLOCK, q.shape[2])
        seen = torch.ones(end - start, end, dtype=torch.bool, device=q.device).tril(start)
        return functional.scaled_dot_product_attention(
            q[:, :, start:end], k[:, :, :end], v[:, :, :end], seen, scale=scaling, enable_gqa=True
        )

    starts = range(0, q.shape[2], BLOCK)
    blocks = [checkpoint(attend, start, use_reentrant=False) for start in starts]
    return torch.cat(blocks, 2).transpose(1, 2), None


def loss_and_gradients(folder, examples, dtype=torch.float32, device="cuda"):
    """The examples have one length, and each is a row of its own."""
    transformers.AttentionInterface.register("blocks", attend_in_blocks)
    model = load_model(folder, dtype).to(device).train()
    model.set_attn_implementation("blocks")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids, labels = (
        torch.tensor([example[name] for example in examples], device=device)
        for name in ("input_ids", "labels")
    )
    hidden = model.model(input_ids=ids, use_cache=False).last_hidden_state[:, :-1].flatten(0, 1)

    def summed_loss(rows, targets):
        return functional.cross_entropy(model.lm_head(rows).float(), targets, reduction="sum")

    blocks = zip(hidden.split(BLOCK), labels[:, 1:].flatten().split(BLOCK), strict=True)
    total = sum(checkpoint(summed_loss, *block, use_reentrant=False) for block in blocks)
    loss = total / count_targets(examples)
    loss.backward()
    return loss.item(), {name: p.grad for name, p in model.named_parameters()}
