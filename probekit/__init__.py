"""Decode causal graphs from the layers of tabular foundation models."""

import lazy_loader

__version__ = "0.2.0.dev0"

# The names in __init__.pyi are imported on first use, so `probekit --help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
