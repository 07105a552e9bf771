"""Arguments, exit status and what a person reads."""
