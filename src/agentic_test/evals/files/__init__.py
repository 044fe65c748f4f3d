"""Read eval files, in JSON or YAML, into the same cases that Python users write."""
