"""The artifact format: the contract between `export`, which writes artifacts, and the runtime, which reads them."""
