"""Programs, and the parts that they are made from. The front ends and `train` build on this."""
