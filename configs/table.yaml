# A classifier from a CSV file, with every default. Run it from the repository's root.
run_dir: runs/table
task:
  name: tabular
  train: examples/parcels.csv  # made-up data; a fifth of it is held out for validation
  target: status
  ignore: [hours]
