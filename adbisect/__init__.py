"""Reduce, inspect and report failing PyTorch gradients."""

__version__ = "0.1.0"
