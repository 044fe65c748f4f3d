"""Catch HTTP calls. Nothing here knows of modes or providers."""
