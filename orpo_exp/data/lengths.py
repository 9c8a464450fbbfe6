"""The lengths of data that is already token ids. It needs no tokenizer, and ignores the ids."""

import numpy as np

from orpo_exp.config.settings import DataSettings
from orpo_exp.console import notice
from orpo_exp.data.rows import TokenSample
from orpo_exp.data.schemas import Context, recognise
from orpo_exp.data.sources import Source
from orpo_exp.data.tokenize import cut
from orpo_exp.errors import SkipRow


def token_lengths(
    sources: list[Source], settings: DataSettings, needs_pairs: bool, window: int, has_encoder: bool
) -> np.ndarray | None:
    """[examples, 3], cut to `window`. None if the data is text."""
    context, lengths, skipped = (
        Context([t for s in sources for t in s.open()], settings, needs_pairs),
        [],
        0,
    )
    for table in context.tables:
        if (schema := recognise(table, context)) is None:
            continue
        for row in table.rows():
            try:
                if not isinstance(sample := schema[1](row.cells), TokenSample):
                    return None
            except SkipRow:
                skipped += 1
                continue
            parts = (sample.prompt or [0], sample.chosen or [0], sample.rejected or [])
            kept = [ids[:window] for ids in parts] if has_encoder else cut(*parts, window, 0)
            lengths.append([len(ids) for ids in kept])
    if skipped and lengths:
        notice(f"{skipped:,} row(s) of {settings.path} can't be read. task=inspect lists them.")
    return np.array(lengths) if lengths else None
