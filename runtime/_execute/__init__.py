"""Running entry points on a device: stages, tiles, threads and training steps."""
