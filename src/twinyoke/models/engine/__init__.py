"""The captured model: a decoder's own `forward`, traced once and replayed as kernels in one parallel region.

`capture.py` makes an `Engine`, `dispatch.py` decides for each call whether it runs, and `methods.py` puts
that into the model. docs/internals.md has a table of the files.
"""
