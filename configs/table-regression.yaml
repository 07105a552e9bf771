# A regression with its own inputs, layers and optimiser. Run it from the repository's root.
run_dir: runs/table-regression
task:
  name: tabular
  train: examples/parcels.csv
  target: hours
  inputs: [distance_km, weight_kg, carrier, express]
  layers:
    - {type: dense, size: 32, activation: tanh}
    - normalization
    - 16
optimizer: {name: sgd, lr: 0.03, momentum: 0.9}
validation: {metric: mae}
