"""Fakes for what a cassette cannot hold: a provider's failures, and the passing of time."""
