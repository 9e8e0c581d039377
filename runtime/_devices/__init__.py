"""Each kind of device: its memory, its arrays, and compiled functions on it."""
