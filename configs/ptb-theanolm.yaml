# TheanoLM's published AdaGrad recipe for the Penn Treebank, which reached test perplexity 104.67.
# docs/language-models.md says where to get the corpus.
run_dir: runs/ptb-theanolm
seed: 1
task:
  name: language_model
  train: data/ptb/ptb.train.txt
  validation: data/ptb/ptb.valid.txt
  test: data/ptb/ptb.test.txt
  sequence_length: 25
  model: {type: lstm, embedding: 100, hidden: 256, init_std: 0.01}
batch:
  size: 32
optimizer:
  name: adagrad
  lr: 1.0
  eps: 0.0                          # theirs is under the root, which is where this puts it:
  initial_accumulator_value: 1e-6
  l2: 2e-5                          # the gradient of their cost, 1e-5 times the squared weights
  clip_step: 5                      # they limit the step, not the gradient; the rate depends on it
validation:
  per_epoch: 1
  readings: 7
  patience: 0
stop:
  rule: no-improvement
  max_epochs: 15
cluster:
  workers: 2
