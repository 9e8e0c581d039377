"""What each target adds to an artifact."""
