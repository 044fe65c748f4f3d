"""Intercept HTTP calls and pass them to handlers. Nothing here knows about modes or providers."""
