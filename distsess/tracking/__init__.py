"""Views of a run: the console, MLflow, the picture and the history table."""
