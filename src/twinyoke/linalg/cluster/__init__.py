"""Linear algebra on Dask arrays, from the same tile graphs as on one machine."""
