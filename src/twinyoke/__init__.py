"""Heavy tensor work, split between matrix engine, vector engine and host."""
