"""Follow a program with its loop counters left as symbols, and record what it does as a tree."""
