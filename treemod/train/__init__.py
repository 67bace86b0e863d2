"""Training: gradients, the optimizer and loss scaling."""
