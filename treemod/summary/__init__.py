"""Show a model: `tabulate`, and the parts from which the other tools build their tables.

`tabulate` makes a summary in three stages:

1. `recording` runs the model and records its calls. `flops`, `stats` and `backward` measure
   those calls, the leaves and their gradients.
2. `survey` turns the model and its calls into the plain data of `rows`.
3. `layout` and `cells` word that data as a table, and `value_tables` does so for `stats=True`.

`table`, `text`, `html` and `display` fit any table to a width and draw it. They know nothing of
models. A new tool's result subclasses `display.Displayed`.
"""
