"""The two sides of a conversation: every kind of agent under test, and a simulated user."""
