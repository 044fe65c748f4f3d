"""One file for each provider API: recognise, normalise, read, write."""
