"""Products of activations with weights that stay as ggml stores them."""
