"""What a model other than a language model is used for, and so what its plan must keep. See `task.py`."""
