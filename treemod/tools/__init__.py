"""Tools that study a model. Only the front of the package imports them."""
