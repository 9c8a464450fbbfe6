"""What a schema sees of a table: its columns, their first values, and the user's overrides."""

import difflib
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from orpo_exp.config.settings import DataSettings
from orpo_exp.data.rows import Cells, Row, Sample, Table, TokenSample, as_text, column_key
from orpo_exp.errors import OrpoError, SkipRow, did_you_mean

Reader = Callable[[Cells], Sample | TokenSample]


class Column(NamedTuple):
    name: str  # As typed.
    key: str

    def get(self, cells: Cells, default: Any = None) -> Any:
        """The cell, however this row spells the column's name."""
        if self.name in cells:
            return cells[self.name]
        return next(
            (value for name, value in cells.items() if column_key(name) == self.key), default
        )

    def require(self, cells: Cells) -> Any:
        value = self.get(cells, SkipRow)
        if value is SkipRow:
            raise SkipRow(f"{self.name} is missing")
        if value is None:
            raise SkipRow(f"{self.name} is null")
        return value

    def text_or_empty(self, cells: Cells) -> str:
        value = self.get(cells)
        return "" if value is None or value != value else as_text(value, self.name)


@dataclass
class Context:
    """What is the same for all the tables of a source."""

    tables: list[Table]
    settings: DataSettings
    needs_pairs: bool
    _distinct: dict[str, list[str]] = field(default_factory=dict)

    @property
    def keep_strings(self) -> bool:
        return self.settings.chat_template == "none"

    def distinct(self, column: Column) -> list[str]:
        """The column's different texts in every table, commonest first. It reads every row."""
        if column.key not in self._distinct:
            rows = (row for table in self.tables for row in table.rows() if not row.problem)
            counts = Counter(_texts(column, rows))
            self._distinct[column.key] = sorted(counts, key=lambda text: (-counts[text], text))
        return self._distinct[column.key]


def _texts(column: Column, rows: Iterable[Row]) -> Iterator[str]:
    for row in rows:
        is_nested = isinstance(column.get(row.cells), list | dict | bytes)
        if not is_nested and (text := column.text_or_empty(row.cells).strip()):
            yield text


def override(role: str, name: str) -> str:
    return f"data.columns.{role}={shlex.quote(name)}"


class Columns:
    """One schema's attempt at a table. It remembers which column was taken for which role."""

    def __init__(self, table: str, sample: list[Row], context: Context) -> None:
        self.table, self.sample, self.context = table, sample, context
        self.taken: dict[str, Column] = {}
        self.by_key: dict[str, Column] = {}
        for name in dict.fromkeys(name for row in sample for name in row.cells):
            self.by_key.setdefault(column_key(name), Column(name, column_key(name)))
        self.overrides = {
            role: self._named(role, name)
            for role, name in asdict(context.settings.columns).items()
            if name is not None
        }

    def find(self, role: str, *tiers: Iterable[str]) -> Column | None:
        """Take a column for `role`: the user's, else one of that name, else by the first tier of
        aliases that has any. Two of one tier are ambiguous."""
        if role in self.overrides:
            return self.take(role, self.overrides[role])
        free = {column.key: column for column in self.free()}
        for aliases in ([column_key(role)], *tiers):
            found = [free[key] for key in dict.fromkeys(aliases) if key in free]
            if len(found) > 1:
                choices = " or ".join(override(role, column.name) for column in found)
                raise self.error(f"more than one column could be the {role}", f"Add {choices}.")
            if found:
                return self.take(role, found[0])
        return None

    def take(self, role: str, column: Column) -> Column:
        self.taken[role] = column
        return column

    def free(self) -> list[Column]:
        used = {column.key for column in (*self.taken.values(), *self.overrides.values())}
        return [column for key, column in self.by_key.items() if key not in used]

    def values(self, column: Column) -> list[Any]:
        """The column's first values, without the gaps."""
        found = (column.get(row.cells) for row in self.sample)
        return [value for value in found if value is not None and value != "" and value != []]

    def texts(self, column: Column) -> list[str]:
        return list(_texts(column, self.sample))

    def mostly(self, column: Column, test: Callable[[Any], bool]) -> bool:
        values = self.values(column)
        return 2 * sum(map(test, values)) >= max(len(values), 1)

    def obeys_overrides(self) -> bool:
        return self.overrides.keys() <= self.taken.keys()

    def describe(self, schema: str) -> str:
        keys = list(self.by_key)
        roles = ", ".join(
            role if column.name == role else f"{role} = {column.name}"
            for role, column in sorted(self.taken.items(), key=lambda item: keys.index(item[1].key))
        )
        unused = [column.name for column in self.free() if self.values(column)]
        return f"{schema} (columns: {roles}" + (
            f"; not used: {', '.join(unused)})" if unused else ")"
        )

    def error(self, cause: str, remedy: str) -> OrpoError:
        names = ", ".join(repr(column.name[:60]) for column in list(self.by_key.values())[:40])
        return OrpoError(f"{self.table}: {cause}. Its columns are: {names}.\n{remedy}")

    def suggest(self, *roles: str) -> str:
        """Overrides to type: for each role the most similar column, or else the next of text."""
        names = [column.name for column in self.by_key.values() if not self._is_numeric(column)]
        guesses = {role: self.overrides[role].name for role in roles if role in self.overrides}
        for cutoff in (0.9, 0.6, 0.0):
            for role in roles:
                left = {name.lower(): name for name in names if name not in guesses.values()}
                close = difflib.get_close_matches(role, left, 1, cutoff) if cutoff else list(left)
                if role not in guesses and close:
                    guesses[role] = left[close[0]]
        return " ".join(override(role, guesses.get(role, "COLUMN")) for role in roles)

    def suggest_free(self, role: str) -> str:
        """An override to type for one role, from the columns that have none yet."""
        names = [column.name for column in self.free() if not self._is_numeric(column)]
        close = difflib.get_close_matches(role, names, 1, cutoff=0)
        return override(role, close[0] if close else "COLUMN")

    def unrecognised(self) -> OrpoError:
        return self.error(
            "can't tell which columns to train on",
            "Name them. For example, by what the file holds:\n"
            f"  pairs:          {self.suggest('prompt', 'chosen', 'rejected')}\n"
            f"  labelled text:  {self.suggest('text', 'label')}\n"
            f"  plain text:     loss=sft {self.suggest('text')}",
        )

    def _is_numeric(self, column: Column) -> bool:
        values = self.values(column)
        return all(str(value).replace(".", "").lstrip("-").isdigit() for value in values[:20])

    def _named(self, role: str, name: str) -> Column:
        if any(name in row.cells for row in self.sample):
            return Column(name, column_key(name))
        if column_key(name) not in self.by_key:
            names = [column.name for column in self.by_key.values()]
            remedy = f"Set data.columns.{role} to one of them.{did_you_mean(name, names)}"
            raise self.error(f"there is no column '{name}'", remedy)
        return self.by_key[column_key(name)]
