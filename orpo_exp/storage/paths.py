"""Files, local and on `gs://` alike: where things are, and how to write and fingerprint them.

A bucket has no append, no lock and no atomic rename of a folder, so nothing here relies on them.
"""

import codecs
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO, Any, cast

PACKAGE = Path(__file__).parents[1]
_BLOCK = 1 << 22
# With TensorFlow installed, etils would use its client for `gs://`, which waits out no outage.
os.environ["EPATH_USE_TF"] = "0"
_uploaded: dict[Path, Any] = {}  # The size and time that each file had when it was sent.
_UTF8 = codecs.getwriter("utf-8")


def conf_folder() -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    return PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"


def cache_folder() -> Path:
    if chosen := os.environ.get("ORPO_EXP_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orpo_exp"


def in_bucket(path: "str | Path") -> bool:
    return str(path).startswith("gs://")


def as_path(text: str) -> Path:
    """An absolute path. On a bucket it is Orbax's kind, which has the methods that we use."""
    if not in_bucket(text):
        return Path(text).expanduser().absolute()
    from etils import epath

    import_module("orpo_exp.storage.bucket")
    return cast(Path, epath.Path(text))


def local_folder(path: Path) -> Path:
    """The folder itself, or a local stand-in for tools that can't write to a bucket."""
    if in_bucket(path):
        path = cache_folder() / "buckets" / str(path).removeprefix("gs://")
        path.mkdir(parents=True, exist_ok=True)
    return path


def upload_local_files(path: Path) -> None:
    """Copies what trackers and the profiler wrote in a bucket's stand-in, if it has changed."""
    if not in_bucket(path):
        return
    local = local_folder(path)
    for name in ("wandb", "tensorboard", "profile"):
        for file in (local / name).rglob("*"):
            state = file.is_file() and (file.stat().st_size, file.stat().st_mtime_ns)
            is_debugging = file.suffix == ".log" or "tmp" in file.relative_to(local).parts
            if state and not is_debugging and _uploaded.get(file) != state:
                copy_file(file, path / file.relative_to(local).as_posix())
                _uploaded[file] = state


def make_folder(path: Path) -> None:
    if not in_bucket(path):  # There a folder is only the start of its files' names.
        path.mkdir(parents=True, exist_ok=True)


def remove_folder(path: Path) -> None:
    if path.exists():
        cast(Any, path).rmtree() if in_bucket(path) else shutil.rmtree(path)


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, _BLOCK)


def move_file(source: Path, target: Path) -> None:
    if in_bucket(source):
        copy_file(source, target)
        source.unlink()
    else:
        make_folder(target.parent)
        source.replace(target)


def copy_files(source: Path, target: Path, but: Iterable[str] = ()) -> None:
    """The files that lie directly in a folder."""
    for file in source.iterdir():
        if file.name not in but and not file.is_dir():
            copy_file(file, target / file.name)


def files_below(folder: Path) -> list[str]:
    """By their relative names."""
    names = []
    for item in folder.iterdir() if folder.is_dir() else ():
        is_folder = item.is_dir() and (in_bucket(item) or not item.is_symlink())
        names += [f"{item.name}/{name}" for name in files_below(item)] if is_folder else [item.name]
    return sorted(names)


def move_folder(source: Path, target: Path) -> None:
    """Buckets and gcsfuse can't rename a folder, so there it is copied and then removed."""
    if not in_bucket(source):
        shutil.move(source, target)
        return
    for name in files_below(source):
        copy_file(source / name, target / name)
    remove_folder(source)


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """Locally, the old folder stays until the new one is whole. A bucket is written in place."""
    if in_bucket(target):
        remove_folder(target)
        yield target
        return
    draft, old = (target.with_name(f".{target.name}.{state}") for state in ("draft", "old"))
    for leftover in (draft, old):
        remove_folder(leftover)
    draft.mkdir()
    try:
        yield draft
        if target.exists():
            move_folder(target, old)
        move_folder(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    remove_folder(old)


@contextmanager
def replacing(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Write a file so that a kill leaves the old one or the new one, never a part."""
    draft = path if in_bucket(path) else path.with_name(f".{path.name}.draft")
    with draft.open("wb") as binary:  # An upload shows only once it is whole.
        yield binary if mode == "wb" else cast(Any, _UTF8(binary, "backslashreplace"))
    if draft != path:
        draft.replace(path)


def _new_digest() -> Any:
    import xxhash  # task=bench runs where it isn't installed.

    return xxhash.xxh3_128()


def digest_files(files: Iterable[Path]) -> str:
    """A fingerprint of local files' bytes, whatever their names and dates."""
    digest = _new_digest()
    for file in files:
        digest.update(f"{file.stat().st_size}:".encode())
        with file.open("rb") as stream:
            while block := stream.read(_BLOCK):
                digest.update(block)
    return digest.hexdigest()


def digest_values(values: Iterable[Any]) -> str:
    digest = _new_digest()
    for value in values:
        digest.update(json.dumps(value, default=repr).encode() + b"\n")
    return digest.hexdigest()


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as stream:
        stream.write(text)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def write_jsonl(path: Path, lines: Iterable[Any]) -> None:
    with replacing(path) as stream:
        stream.writelines(to_json(line) + "\n" for line in lines)


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def read_jsonl(path: Path) -> list[Any]:
    """Nothing for a missing file. What follows the last line break was cut short by a kill."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line]
