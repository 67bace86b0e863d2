"""`tm.flow`: show which module feeds which.

`flow.py` is the entry point. `tracing` reads a forward pass into a graph of operations, `rows`
turns that into rows and folds them, `lanes` draws the lines between rows, and `display` the rest.
"""
