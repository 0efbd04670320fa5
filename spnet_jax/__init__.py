"""Semantic segmentation in JAX and Flax, with the Strip Pooling and Deep Parsing networks."""

import lazy_loader

# The names are in `__init__.pyi`. Each loads on first use, so the command line starts at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
