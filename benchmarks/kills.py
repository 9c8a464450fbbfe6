"""Kills a run again and again, and checks that it ends as an unbroken one does.

python kills.py model.path=MODEL data.path=PAIRS train.steps=120 train.checkpoint_every=3
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from orpo_exp.storage.paths import read_jsonl

KILLS = 20
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def main(overrides: list[str], scratch: Path) -> None:
    def command(name: str) -> list[str]:
        return [sys.executable, "-m", "orpo_exp", *overrides, f"run_dir={scratch / name}"]

    def results(name: str) -> list[tuple]:
        lines = read_jsonl(scratch / name / "metrics.jsonl")
        return [(line["step"], line["split"], line["loss"]) for line in lines]

    def is_saving() -> bool:
        return any(scratch.glob("broken/checkpoints/*tmp*"))

    subprocess.run(command("whole"), check=True, **QUIET)
    steps = results("whole")[-1][0]
    for number, goal in enumerate(sorted(random.choices(range(1, steps), k=KILLS))):
        process, began = subprocess.Popen(command("broken"), **QUIET), time.time()
        log = scratch / "broken" / "metrics.jsonl"
        if number % 5 == 4:  # While it starts or restores.
            time.sleep(random.uniform(2, 8))
        while number % 5 != 4 and process.poll() is None:
            is_new = log.exists() and log.stat().st_mtime > began
            if is_new and any(line[0] >= goal for line in results("broken")):
                time.sleep(random.uniform(0, 0.3))
                break
            time.sleep(0.01)
        process.kill()
        last = max((line[0] for line in results("broken")), default=0)
        saving = ", with a save unfinished" if is_saving() else ""
        print(f"Kill {number + 1}: status {process.wait()}, after step {last}{saving}", flush=True)
    subprocess.run(command("broken"), check=True, **QUIET)

    whole, broken = (
        [file.read_bytes() for file in sorted(scratch.glob(f"{name}/export/*.safetensors"))]
        for name in ("whole", "broken")
    )
    same = {"weights": whole == broken, "metrics": results("whole") == results("broken")}
    print(
        ", ".join(
            f"{what} {'identical' if is_same else 'DIFFER'}" for what, is_same in same.items()
        )
    )
    sys.exit(not all(same.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1:], Path(folder))
