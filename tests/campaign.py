"""Runs one job again and again under random faults, and checks that it ends as an unbroken one."""

import json
import random
import re
import resource
import signal
import time
from collections import Counter

from tests.helpers import TIMINGS, arguments, start

STEPS, EVERY = 60, 3
SETTINGS = (
    f"train.steps={STEPS} train.checkpoint_every={EVERY} train.eval_every=20 train.batch_size=6 "
    "optim.lr=1e-3 data.eval_fraction=0.3 train.keep_checkpoints=2"
)
SIGNALS = {name: getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")}
LOCAL_FAULTS = ("kill", "kill", "early kill", *SIGNALS, "full disk", "truncate", "truncate")
STORE_FAULTS = ("kill", "SIGTERM", "truncate", *["errors", "slow"] * 3)
USERS_FILES = ("notes.txt", "export/model.gguf")


class LocalFolder:
    def __init__(self, path):
        self.run_dir = path

    def names(self):
        try:
            return [
                str(p.relative_to(self.run_dir)) for p in self.run_dir.rglob("*") if p.is_file()
            ]
        except FileNotFoundError:  # A checkpoint went while it was being listed.
            return self.names()

    def read(self, name):
        return (self.run_dir / name).read_bytes()

    def write(self, name, data):
        (self.run_dir / name).parent.mkdir(parents=True, exist_ok=True)
        (self.run_dir / name).write_bytes(data)


class StoreFolder:
    def __init__(self, store, name):
        self.store, self.prefix, self.run_dir = store, f"{name}/", f"gs://bucket/{name}"

    def names(self):
        return [
            n.removeprefix(self.prefix) for n in [*self.store.objects] if n.startswith(self.prefix)
        ]

    def read(self, name):
        return self.store.read(self.prefix + name)

    def write(self, name, data):
        self.store.objects[self.prefix + name] = (next(self.store.generations), data)


class Unhurried:
    """Without this callback, a quick machine ends the run before the faults can strike."""

    def on_step(self, step, metrics):
        time.sleep(0.1)


def whole_checkpoints(folder):
    found = (re.fullmatch(r"checkpoints/(\d+)/commit_success.txt", name) for name in folder.names())
    return sorted(int(match[1]) for match in found if match)


def outcome(folder):
    lines = map(json.loads, folder.read("metrics.jsonl").splitlines())
    untimed = [{key: line[key] for key in line.keys() - TIMINGS} for line in lines]
    return untimed, folder.read("export/model.safetensors")


def finish_run(process, statuses):
    try:
        output, _ = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode in statuses, output
    assert "Traceback" not in output, output
    return output


def run_under_faults(folder, model, pairs, expected, faults, seed):
    """Gives the faults that struck. The run may finish before some of them can."""
    chance, struck, process = random.Random(seed), Counter(), None
    words = arguments(folder.run_dir, model, pairs, SETTINGS)
    for fault in faults:
        process = process or start(*words, "train.callbacks=[tests.campaign.Unhurried]")
        newest = max(whole_checkpoints(folder), default=0)
        goal = newest + EVERY * (1 + (fault == "truncate"))
        while fault != "early kill" and process.poll() is None:
            if max(whole_checkpoints(folder), default=0) >= goal:
                break
            time.sleep(0.05)
        time.sleep(chance.uniform(0, 5 if fault == "early kill" else 0.3))
        if process.poll() is not None:
            break
        if "summary.json" in folder.names():
            for name in USERS_FILES:
                folder.write(name, b"mine")
        struck[fault] += 1
        if fault in ("errors", "slow"):
            until = time.monotonic() + (seconds := chance.uniform(1, 4))
            setattr(folder.store, "down_until" if fault == "errors" else "slow_until", until)
            time.sleep(seconds)
            continue
        newest = max(whole_checkpoints(folder), default=0)
        if fault == "full disk":
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
            finish_run(process, (0, 1))
        else:
            process.send_signal(SIGNALS.get(fault, signal.SIGKILL))
            finish_run(process, (0, 75) if fault in SIGNALS else (0, -9))
        process = None
        assert max(whole_checkpoints(folder), default=0) >= newest, fault
        if fault == "truncate":
            truncate(folder, chance)
    finish_run(process or start(*words), (0,))
    assert outcome(folder) == expected, faults
    assert all(folder.read(name) == b"mine" for name in USERS_FILES)
    return struck


def truncate(folder, chance):
    names, steps = ["metrics.jsonl", "summary.json"], whole_checkpoints(folder)
    if len(steps) > 1:  # The only one would have to be restored from a copy.
        own = [name for name in folder.names() if name.startswith(f"checkpoints/{steps[-1]}/")]
        names.append(max(own, key=lambda name: len(folder.read(name))))
    name = chance.choice(names)
    folder.write(name, folder.read(name)[: chance.randrange(len(folder.read(name)) // 2)])
