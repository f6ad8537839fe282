"""The captured model: a decoder's own `forward`, traced once and replayed as kernels in one parallel region.

tracing.py    runs `forward` for one token, and gives a `graph.py`
lowering.py   cuts the graph into stages, in the plan's number formats; `products.py` holds their weights
schedule.py   turns the stages into jobs for a number of tokens
running.py    cuts a call into chunks, over the cache of `pages.py`
checking.py   compares the result with `forward`
serving.py    decides for each call of the model whether to take it; `guard.py` notices changes
"""
