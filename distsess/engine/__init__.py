"""One replica of the model: its data, its step and its collectives."""
