# A laptop's configuration with only its paths, its workers and the MLflow server changed.
run_dir: s3://distsess/runs/language-model
task:
  name: language_model
  train: s3://distsess/data/train.txt
  validation: s3://distsess/data/validation.txt
stop: {max_epochs: 10}
checkpoint: {every: 2 minutes}
cluster: {workers: 2}
tracking: {uri: "http://mlflow:5000"}
