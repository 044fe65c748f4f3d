"""Read model traffic as what an agent did: steps, tool calls and tokens."""
