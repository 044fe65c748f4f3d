"""Send recorded requests to a live model again, and report how its behaviour differs."""
