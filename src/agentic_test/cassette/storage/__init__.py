"""The cassette file: its format, and reading and writing it."""
