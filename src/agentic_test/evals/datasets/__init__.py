"""Golden sets: tables of examples, and the cases that their rows become."""
