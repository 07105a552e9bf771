"""Built-in tasks, written against the public `Task` alone."""
