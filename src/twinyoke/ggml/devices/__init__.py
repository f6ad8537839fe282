"""Devices that run the ops of a ggml graph. They know its types and ops, and nothing of its library."""
