"""The checks. Each is one class, and one with a `key` can also be used in eval files."""
