"""Where workers run: in this process, in plain processes or on Ray Train."""
