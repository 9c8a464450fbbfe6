"""What a run prints. Messages go around any progress bar that is on screen."""

import sys
from typing import Any

from tqdm import tqdm

_quiet = False


def set_quiet(quiet: bool) -> None:
    """Of several hosts, only one speaks. Errors still show on each."""
    global _quiet
    _quiet = quiet


def say(text: str = "") -> None:
    if _quiet:
        return
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def notice(text: str) -> None:
    say(f"Note: {text}")


def warn(text: str) -> None:
    say(f"Warning: {text}")


def describe(metrics: dict[str, Any]) -> str:
    names = {"pair_accuracy": "accuracy", "classification_accuracy": "classification accuracy"}
    shares = [f"{title} {metrics[name]:.1%}" for name, title in names.items() if name in metrics]
    return ", ".join([f"loss {metrics['loss']:.4f}", *shares])


def progress_bar(label: str, unit: str, **options: Any) -> tqdm:
    # A log file keeps every redraw, so redraw rarely there.
    interval = 0.2 if sys.stderr.isatty() else 10.0
    options |= {"disable": True} if _quiet else {}
    return tqdm(desc=label, unit=f" {unit}", mininterval=interval, dynamic_ncols=True, **options)
