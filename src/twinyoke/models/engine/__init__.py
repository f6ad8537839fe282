"""The captured model: a model's own `forward`, traced once and replayed as kernels in one parallel region.

`capture.py` makes an `Engine` for a language model, or an `Encoder` for a base model. `calls.py` and
`encoder_calls.py` decide for each call whether it runs, and `methods.py` puts that into the model.
docs/internals.md has a table of the files.
"""
