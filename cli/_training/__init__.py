"""What `pinnion train` needs around its steps: batches, ranks and saves."""
