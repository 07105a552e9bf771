"""From a position in the data to one rank's micro-batches."""
