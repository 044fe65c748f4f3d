"""The two sides of a conversation: the agent under test, and a simulated user."""
