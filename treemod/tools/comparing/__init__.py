"""Compare two models layer by layer. `compare.py` is the entry point."""
