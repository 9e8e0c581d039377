"""The pipeline from a program to an artifact's folder."""
