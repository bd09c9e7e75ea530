"""LoRA teaches a pretrained base model to answer and stop, with the real model from the hub."""

import os
import subprocess
from pathlib import Path

import peft
import transformers

JOB = Path(__file__).parent.parent / "examples/base-model-lora.yaml"
UNSEEN = ["What is the capital of Spain?", "Do fish live in water?", "Which planet is red?"]


def test_adapter_of_a_base_model_answers_and_stops_in_peft(tmp_path):
    out = tmp_path / "out"
    command = ["temper", "train", JOB, f"--set=output.dir={out}", f"--cache-dir={tmp_path}/cache"]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "2"})

    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "adapter", padding_side="left")
    tokenizer.pad_token = "<|endoftext|>"
    base = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M", dtype="float32"
    )
    model = peft.PeftModel.from_pretrained(base, out / "adapter")
    chats = [[{"role": "user", "content": question}] for question in UNSEEN]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    ids = model.generate(**prompts, **ends, max_new_tokens=50, do_sample=False)
    for answer in tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :]):
        assert answer.startswith("Short answer: ") and "\nWhy: " in answer, answer
        assert answer.replace(tokenizer.pad_token, "").endswith("<|im_end|>"), answer
