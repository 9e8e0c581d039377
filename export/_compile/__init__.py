"""From StableHLO to machine code, through IREE's compiler."""
