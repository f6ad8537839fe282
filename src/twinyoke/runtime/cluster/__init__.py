"""Run tile graphs on Dask. Only what takes a Dask array imports this."""
