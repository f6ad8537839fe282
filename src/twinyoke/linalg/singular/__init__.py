"""The SVD: by LAPACK, or in two stages."""
