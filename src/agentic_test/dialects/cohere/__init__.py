"""Cohere, and its chat API."""
