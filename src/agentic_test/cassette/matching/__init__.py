"""Find the recording that answers a request."""
