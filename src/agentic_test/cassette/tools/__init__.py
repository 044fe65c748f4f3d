"""Record and replay the calls of tools."""
