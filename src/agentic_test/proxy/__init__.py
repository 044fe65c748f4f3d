"""Record and replay the model calls of another process."""
