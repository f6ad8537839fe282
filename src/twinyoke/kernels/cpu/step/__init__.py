"""A captured model's kernels besides its products: row programs, paged attention, and the driver."""
