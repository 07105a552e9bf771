"""File formats: random-access readers, and writers of predictions."""
