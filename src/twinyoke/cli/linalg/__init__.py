"""`twinyoke cholesky`, `solve`, `svd` and `pca`: the commands for matrices in files."""
