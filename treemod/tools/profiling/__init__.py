"""`tm.profile`: show which modules take a function's time.

`profile.py` is the entry point. `places` traces the function and finds the module of each call,
`labels` keeps each module's operations apart and names them, `events` reads their times from JAX's
profiler, and `display` puts those in a table.
"""
