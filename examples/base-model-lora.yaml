# Teaches a base model, which has no chat template, to answer and then stop. It runs on a CPU or a
# GPU. The chats are model-written.
name: base-model-lora
model:
  source: HuggingFaceTB/SmolLM2-135M
data:
  train: [quickstart-chats.jsonl]
  template: chatml
training:
  epochs: 4
  max_steps: 24
  tokens_per_micro_batch: 256
optimizer:
  learning_rate: 2.0e-3
  warmup_ratio: 0.1
  min_learning_rate_ratio: 0.1
lora:
  rank: 8
  alpha: 16
output:
  dir: out/base-model-lora
