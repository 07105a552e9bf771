# The Penn Treebank within the size of TheanoLM's model (3.94 million parameters).
# docs/language-models.md says where to get the corpus.
run_dir: runs/ptb
seed: 1
task:
  name: language_model
  train: data/ptb/ptb.train.txt
  validation: data/ptb/ptb.valid.txt
  test: data/ptb/ptb.test.txt
  sequence_length: null
  model: {type: lstm, embedding: 256, hidden: 416, dropout: 0.25, tie_weights: true}
batch:
  size: 32
optimizer:
  name: adamw
  lr: 3e-3
  weight_decay: 0.15
  clip_norm: 1.0
  schedule: {type: linear, warmup: 200 updates}
validation:
  readings: 1                       # the schedule anneals, so no verdict steers the run
  patience: null
stop:
  rule: epoch-count
  max_epochs: 10
cluster:
  workers: 2
