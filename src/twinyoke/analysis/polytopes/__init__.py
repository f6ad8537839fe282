"""Integer sets and functions of loop counters, through isl, and the number of points in a set."""
