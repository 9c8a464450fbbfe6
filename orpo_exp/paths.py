"""Files: where the package keeps things, and how to write and fingerprint them safely."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import xxhash

PACKAGE = Path(__file__).parent


def conf_folder() -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    return PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"


def cache_folder() -> Path:
    if chosen := os.environ.get("ORPO_EXP_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orpo_exp"


def digest_files(files: Iterable[Path]) -> str:
    """A fingerprint of the files' bytes, whatever their names and dates."""
    digest = xxhash.xxh3_128()
    for file in files:
        digest.update(f"{file.stat().st_size}:".encode())
        with file.open("rb") as stream:
            while block := stream.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()


def digest_values(values: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for value in values:
        digest.update(json.dumps(value, default=repr).encode() + b"\n")
    return digest.hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Write a text file so that a kill leaves the old one or the new one, never a part."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        yield stream
    draft.replace(path)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as stream:
        stream.write(to_json(value, indent=2) + "\n")


def write_jsonl(path: Path, lines: Iterable[Any]) -> None:
    with replacing(path) as stream:
        stream.writelines(to_json(line) + "\n" for line in lines)


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))
