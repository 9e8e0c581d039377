"""What each target adds to an artifact. `base.Target` is the interface, and `registry.TARGETS` lists them all."""
