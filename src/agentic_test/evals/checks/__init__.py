"""Each check is one class. One with a `key` is also an expectation of eval files."""
