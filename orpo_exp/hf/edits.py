"""A stored tensor as an adapter and added tokens change it. Each slice is computed on demand."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orpo_exp.errors import OrpoError
from orpo_exp.hf.folder import ModelFolder
from orpo_exp.hf.table import Entry

BLOCK_ROWS = 4096


@dataclass
class Edited:
    """It is indexed as safetensors' slices are. Rows beyond the stored ones start as zeros."""

    stored: Any
    shape: tuple[int, ...]
    update: tuple[np.ndarray, np.ndarray] | None = None  # [rows, rank] and [rank, columns]
    rows: dict[int, np.ndarray] = field(default_factory=dict)

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        cuts: tuple[slice, ...] = index if isinstance(index, tuple) else (index,)
        first, columns = cuts[0], cuts[1:]
        wanted, held = range(self.shape[0])[first], _shape(self.stored)[0]
        every = [*columns, *[slice(None)] * len(self.shape)]
        sizes = [len(range(n)[cut]) for n, cut in zip(self.shape[1:], every, strict=False)]
        values = np.zeros((len(wanted), *sizes), np.float32)
        if wanted.start < held:
            part = self.stored[slice(wanted.start, min(wanted.stop, held)), *columns]
            values[: len(part)] = part
        if self.update is not None:
            added = self.update[0][first] @ self.update[1][:, *columns]
            values[: len(added)] += added
        for token, row in self.rows.items():
            if token in wanted:
                values[token - wanted.start] = row[*columns]
        return values


def edited(folder: ModelFolder, entry: Entry, name: str, stored: Any) -> Any:
    """`name` is the tensor's. With nothing to change, `stored` itself."""
    adapter, tokens, module = folder.adapter, folder.template_tokens, name.removesuffix(".weight")
    is_vocabulary = entry.weight.ours[0] in ("tokens.weight", "head.weight")
    is_adapted = adapter and (name in adapter.whole or module in adapter.factors)
    if not (is_adapted or (is_vocabulary and (tokens or adapter))):
        return stored
    source = adapter.whole.get(name, stored) if adapter else stored
    if _shape(source)[is_vocabulary:] != entry.their_shape[is_vocabulary:]:
        return stored if source is stored else Edited(source, _shape(source))  # To be refused.
    found = Edited(source, entry.their_shape)
    if adapter is not None:
        found.rows = dict(adapter.rows.get(module, {}))
        if module in adapter.factors and module not in folder.continued:
            a, b = adapter.factors[module]
            is_transposed = entry.weight.transposed or module in adapter.embeddings
            left, right = (a.T, b.T) if is_transposed else (b, a)
            if len(left) != _shape(source)[0] or right.shape[1] != found.shape[1]:
                raise wrong_base(folder, module)
            found.update = (left * np.float32(adapter.scale), right)
    if tokens and is_vocabulary and tokens.copies:
        mean = _mean_row(found, min(_shape(source)[0], found.shape[0]))
        fresh = {
            n: mean if twin is None else found[twin : twin + 1][0]
            for n, twin in tokens.copies.items()
        }
        found.rows |= fresh
    return found


def wrong_base(folder: ModelFolder, name: str) -> OrpoError:
    return OrpoError(
        f"{name} of the adapter {folder.name} fits no tensor of its base model. "
        "Set model.base_path to the model that it was trained on."
    )


def _mean_row(matrix: Edited, rows: int) -> np.ndarray:
    blocks = (matrix[start : min(start + BLOCK_ROWS, rows)] for start in range(0, rows, BLOCK_ROWS))
    return np.sum([block.sum(axis=0, dtype=np.float64) for block in blocks], axis=0) / rows


def _shape(tensor: Any) -> tuple[int, ...]:
    return tensor.shape if isinstance(tensor, np.ndarray) else tuple(tensor.get_shape())
