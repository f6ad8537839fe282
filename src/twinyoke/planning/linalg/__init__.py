"""Task graphs and searches for Cholesky and the SVD. `twinyoke.linalg` runs them."""
