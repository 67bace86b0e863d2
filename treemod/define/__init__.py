"""What a module class may declare, and what its fields may hold.

`classes.py` runs once for each class statement. `values.py` runs whenever a field is assigned, and
uses `hidden_modules.py` to search the value for weights that JAX would not see.
"""
