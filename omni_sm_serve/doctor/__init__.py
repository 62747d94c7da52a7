"""Implements the checks of `omni-sm-serve doctor`. They start nothing and do not import torch."""
