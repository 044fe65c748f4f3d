"""Explain why a request matches no recording. It is imported only after a miss."""
