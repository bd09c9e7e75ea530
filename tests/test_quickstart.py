"""The README's first command, with the real model from the hub."""

import json
import os
import subprocess
from pathlib import Path

import transformers

JOB = Path(__file__).parent.parent / "examples/quickstart.yaml"
UNSEEN = ["What is the capital of Spain?", "Do fish live in water?", "Which planet is red?"]


def answers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    for question in UNSEEN:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=60, do_sample=False)
        yield tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])


def test_quickstart_teaches_its_manner_of_answering(tmp_path):
    out = tmp_path / "out"
    command = ["temper", "train", JOB, f"--set=output.dir={out}", f"--cache-dir={tmp_path}/cache"]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "2"})

    losses = [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 30 and sum(losses[-5:]) < sum(losses[:5]) / 2
    for answer in answers(out / "model"):
        assert answer.startswith("Short answer: ") and "\nWhy: " in answer
        assert answer.endswith("<|im_end|>")
