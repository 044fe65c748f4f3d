"""A run as people and tools read it, and runs on disk."""
