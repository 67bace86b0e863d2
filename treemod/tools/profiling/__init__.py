"""`tm.profile`: show which modules take a function's time.

`profile.py` is the entry point. `places` traces the function and finds the module of each call,
`labels` keeps each module's operations apart and names them, `program` finds those names in the
compiled text, `events` reads what JAX's profiler recorded, `shares` joins the two into each
module's time, and `display` puts that in a table.
"""
