"""How wrong a solution is."""
