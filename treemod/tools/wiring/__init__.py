"""`tm.flow`: show which module feeds which.

`flow.py` is the entry point. `tracing` reads a forward pass into a graph of operations, `pruning`
chooses what to show of it, `rows` turns that into rows, `folding` finds the runs of like blocks,
`lanes` draws the lines between rows, and `display` puts them in a table.
"""
