"""Cut a problem into tasks for the CPU kernels."""
