"""Preference-tuning of language models with ORPO, in JAX.

The names in `__all__` are the whole public Python API. Each loads on first use, so the step's
functions need neither Hydra, wandb nor datasets.
"""

import lazy_loader

# `__init__.pyi` lists the names.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
