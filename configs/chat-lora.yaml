# Teaches SmolLM2 to answer as a parcel desk, in a few minutes on two CPU cores.
# Needs the causal-lm extra. The chats are made up, from a few sentence patterns.
run_dir: runs/chat-lora
task:
  name: causal_lm
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  train: examples/parcel-chats/train.jsonl
  validation: examples/parcel-chats/validation.jsonl
  sequence_length: 256
  lora: {rank: 16}
  pack: true
batch:
  size: 2
optimizer:
  lr: 2e-3
  schedule: {type: cosine, warmup: 10%}
validation:
  per_epoch: 3
stop:
  max_epochs: 1
checkpoint:
  every: 30 seconds
cluster:
  workers: 2
