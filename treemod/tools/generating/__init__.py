"""`tm.generate` and `tm.stream`.

`request.py` checks the arguments, and `generate.py` has the loop. `sampling.py` turns logits into
tokens. `faults.py` finds the models and prompts for which those tokens would be wrong, and
`positions.py` those whose positions are the cause.
"""
