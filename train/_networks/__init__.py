"""The trial solution, and its derivatives."""
