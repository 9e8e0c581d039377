"""A routine in each language."""
