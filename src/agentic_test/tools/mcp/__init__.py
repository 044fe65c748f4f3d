"""Record and replay sessions with MCP servers."""
