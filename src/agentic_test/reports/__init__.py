"""Format a run for people and tools, and keep runs on disk."""
