"""`agentic-test serve`: saved runs as pages, and a JSON API for checks in any language."""
