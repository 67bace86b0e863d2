"""Training: gradients, the optimizer, loss scaling, metrics and moving averages."""
