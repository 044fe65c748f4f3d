"""Record model calls and replay them."""
