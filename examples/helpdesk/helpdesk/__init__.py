"""A support service that knows nothing of how it is tested."""
