"""A running model: the scope, attributes, calls, `apply` and keys."""
