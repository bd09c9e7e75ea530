# Teaches a small chat model to reply "Short answer: ... Why: ...". It runs on a CPU or a GPU.
# The chats are model-written.
name: quickstart
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: [quickstart-chats.jsonl]
training:
  epochs: 3
  max_steps: 30
  tokens_per_micro_batch: 256
optimizer:
  learning_rate: 5.0e-5
  warmup_steps: 3
output:
  dir: out/quickstart
