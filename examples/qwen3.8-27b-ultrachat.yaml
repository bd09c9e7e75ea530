# Qwen 3.8 27B on ultrachat_200k, over 32 GPUs of 80 GB.
#
#   temper plan examples/qwen3.8-27b-ultrachat.yaml
#   temper submit examples/qwen3.8-27b-ultrachat.yaml --set output.dir=/shared/qwen3.8-ultrachat
name: qwen3.8-27b-ultrachat
model:
  source: Qwen/Qwen3.8-27B
data:
  train: ["hf://datasets/HuggingFaceH4/ultrachat_200k/data/train_sft-*.parquet"]
  # Holds out about a thousand of the 208,000 chats.
  eval_fraction: 0.005
training:
  epochs: 1
  tokens_per_micro_batch: 8192
  micro_batches_per_step: 32
  eval_every_steps: 200
optimizer:
  learning_rate: 1.0e-5
  warmup_steps: 30
resources:
  ranks: 32
output:
  dir: out/qwen3.8-27b-ultrachat
