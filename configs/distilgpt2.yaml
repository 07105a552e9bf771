# Fine-tunes distilgpt2 on part of the Penn Treebank, in a few minutes on two CPU cores.
# Needs the causal-lm extra. docs/language-models.md says where to get the corpus.
run_dir: runs/distilgpt2
seed: 1
task:
  name: causal_lm
  model: distilbert/distilgpt2
  train: data/ptb/ptb.train.txt
  validation: data/ptb/ptb.valid.txt
  test: data/ptb/ptb.test.txt
  sequence_length: 64
batch:
  size: 16
optimizer:
  lr: 2e-4
  schedule: {type: linear, warmup: 4 updates}
validation:
  every: 20 updates
  max_samples: 128
  patience: null
test:
  max_samples: 256
stop:
  max_updates: 40
cluster:
  workers: 2
