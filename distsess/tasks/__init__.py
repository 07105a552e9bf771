"""Built-in tasks. Each is a `Task` like any user's."""
