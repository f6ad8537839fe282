"""The two-stage SVD as task graphs, one file a stage, and the search among them."""
