"""Transforms that know of modules: `grad`, `through`, `scan`, `vmap`, `capture` and `intervene`."""
