"""Eval files: JSON or YAML, in two layouts, which load into the cases that Python users have."""
