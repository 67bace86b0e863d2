"""The scope of a call: the call wrapper, `init`, `apply`, keys, initializers and capture."""
