"""Layouts: the host's side of a step. Each turns examples into arrays and runs compiled code.

They change memory and speed, never the result.
"""

from orpo_exp.layouts.base import Layout, Workload
from orpo_exp.layouts.packed import PackedLayout
from orpo_exp.layouts.padded import PaddedLayout

__all__ = ["LAYOUTS", "Layout", "Workload"]

LAYOUTS: dict[str, type[Layout]] = {"packed": PackedLayout, "padded": PaddedLayout}
