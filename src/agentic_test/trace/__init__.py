"""Model traffic read as what an agent did."""
