"""Our operators against installed baselines, a family in each file. benchmarks/ imports the same work."""
