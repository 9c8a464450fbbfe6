"""Results that one trial of a sweep leaves for the others, in whichever process they run."""

import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orpo_exp.parallel import hosts
from orpo_exp.storage import paths

MEMO_FOLDER = ".shared"  # In a sweep's folder, until the sweep ends.


@dataclass(frozen=True)
class Memo:
    """Each result is JSON, and is found by all that decides it. With no folder, none is kept."""

    folder: Path | None = None
    facts: tuple[Any, ...] = ()

    def of(self, *facts: Any) -> "Memo":
        return Memo(self.folder, (*self.facts, *facts))

    def get(self, compute: Callable[[], Any]) -> Any:
        if (found := self.read()) is None:
            self.write(found := compute())
        return found

    def read(self) -> Any:
        """Hosts compute together, so none takes a result that another lacks."""
        if self.folder is None:
            return None
        found = None
        with suppress(FileNotFoundError, ValueError):
            found = paths.read_json(self.folder / self._name)
        return found if all(hosts.gather("memo read", found is not None)) else None

    def write(self, value: Any) -> None:
        if self.folder is None:
            return
        with hosts.together("memo written"):
            if hosts.is_main():
                paths.make_folder(self.folder)
                file = self.folder / self._name
                # Trials that run side by side must not share a draft.
                own = file if paths.in_bucket(file) else self.folder / secrets.token_hex(8)
                paths.write_text(own, json.dumps(value))
                if own != file:
                    own.replace(file)

    @property
    def _name(self) -> str:
        return f"{paths.digest_values(self.facts)}.json"


NO_MEMO = Memo()
