"""A program as tasks: their counts, their kinds and their work on each processor."""
