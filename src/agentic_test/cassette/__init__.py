"""Record model calls into a file and replay them. `recorder` shows a cassette's whole life."""
