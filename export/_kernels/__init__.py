"""pinnion's own kernels: an analysis of IREE's dispatches, and a printer for each kind of device."""
