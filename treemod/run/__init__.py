"""A running model: the scope, attributes, calls, `apply`, hooks, transforms and keys."""
