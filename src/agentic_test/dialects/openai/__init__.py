"""OpenAI, the providers that copy its APIs, and those APIs."""
