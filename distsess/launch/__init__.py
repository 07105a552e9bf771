"""Where workers run: in this process, in plain ones, under torchrun or Slurm, or on Ray Train."""
