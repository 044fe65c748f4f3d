"""Run tests that were written for vcrpy, on their own files and with their own configuration."""
