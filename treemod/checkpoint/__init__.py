"""Checkpoints: safetensors files keyed by path."""
