"""`cluster.sharding: full`: each rank holds some rows of every weight, gradient and moment."""
