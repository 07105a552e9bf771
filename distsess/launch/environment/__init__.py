"""Workers that torchrun or Slurm has started. Rank 0's process is the driver as well."""
