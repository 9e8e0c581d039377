"""Models on grids whose sizes are chosen at the call."""
