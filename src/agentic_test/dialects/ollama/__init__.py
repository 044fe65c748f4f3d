"""Ollama, and its own API."""
