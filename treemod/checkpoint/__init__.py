"""Checkpoints: safetensors files keyed by path."""

from treemod.checkpoint.loading import load
from treemod.checkpoint.pytorch import from_torch
from treemod.checkpoint.saving import save

__all__ = ["from_torch", "load", "save"]
