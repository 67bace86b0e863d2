"""`tm.compare`: run two models, and find the first layer at which they differ.

`compare.py` is the entry point. `calls` and `pytorch` record each model's calls, `pairing` pairs
them by name, `rows` measures each pair, and `comparison` words the result.
"""
