"""Choose the tasks to offload, and predict the result."""
