"""Training: the optimizer, loss scaling and moving averages. Start with optimizer.py."""
