"""From a problem to a program, and from that to a solution."""
