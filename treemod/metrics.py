"""Metrics that add up over batches."""

from treemod.train.metrics import Accuracy, Mean

__all__ = ["Accuracy", "Mean"]
