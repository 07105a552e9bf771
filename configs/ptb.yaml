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
  model:
    type: lstm
    embedding: 256
    hidden: 432
    tie_weights: true
    dropout: 0.25
    word_dropout: 0.1
    recurrent_dropout: 0.2
batch:
  size: 32
optimizer:
  name: adamw
  lr: 7e-3
  weight_decay: 0.08
  clip_norm: 1.0
  schedule: {type: linear, warmup: 200 updates, floor: 0.1}
validation:
  average: true
  readings: 1                       # the schedule anneals, so no verdict steers the run
  patience: null
stop:
  rule: epoch-count
  max_epochs: 10
cluster:
  workers: 2
