"""Our operators against installed baselines, a family in each file. benchmarks/ shares the baselines."""
