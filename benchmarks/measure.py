"""Runs a command, and measures it from outside."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple


class Measured(NamedTuple):
    seconds: float
    peak_gib: float  # Resident memory.


class Failed(Exception):
    pass


def measure(command: list[str], log: Path, **environment: str) -> Measured:
    began = time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | environment
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise Failed(f"{' '.join(command)} failed:\n{log.read_text()[-2000:]}")
    unit = 2**30 if sys.platform == "darwin" else 2**20
    return Measured(time.perf_counter() - began, usage.ru_maxrss / unit)
