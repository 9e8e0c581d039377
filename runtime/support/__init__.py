"""What every package needs around its work: errors, files, locks, progress, the processor and MPI ranks."""
