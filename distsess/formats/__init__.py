"""Users' data: readers of tables, corpora and their tokens, and writers of predictions."""
