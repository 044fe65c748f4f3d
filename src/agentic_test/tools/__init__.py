"""Take over an agent's functions and webhooks, to watch or mock them."""
