"""`twinyoke convert`, `evaluate` and `generate`: the commands for Hugging Face models."""
