"""Sweeps: a Hydra sweeper that names, resumes and ranks its trials."""

import sys
from pathlib import Path


def register() -> None:
    """Hydra loads sweepers only from the `hydra_plugins` namespace, so add our part of it."""
    sys.path.append(str(Path(__file__).with_name("path")))
