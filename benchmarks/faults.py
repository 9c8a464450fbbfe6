"""The fault campaign, on the tests' tiny model. Run it from the repository's root.

    python -m benchmarks.faults local --faults 70
    unshare --map-root-user --net python -m benchmarks.faults store --faults 30
    unshare --map-root-user --net python -m benchmarks.faults outage --during save

Google's clients look for a cloud metadata address, so the fake store needs a namespace that has
only loopback.
"""

import argparse
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests import conftest  # noqa: F401  # It sets the tests' variables, before JAX reads them.

# isort: split
from tests import campaign, tiny
from tests.fake_store import FakeStore, isolate
from tests.helpers import arguments, start, write_jsonl

# The first such request starts the outage.
REQUESTS = {
    "save": ("POST", "checkpoints/9/params"),
    "restore": ("GET", "/params/"),
    "metrics": ("POST", "run/metrics.jsonl"),
}


def outage(args: argparse.Namespace, store: FakeStore, job: tuple, expected: tuple) -> None:
    folder = campaign.StoreFolder(store, "run")
    words = arguments(folder.run_dir, *job, campaign.SETTINGS)
    process = start(*words)
    while not campaign.whole_checkpoints(folder) and process.poll() is None:
        time.sleep(0.05)
    if args.during == "restore":
        process.send_signal(campaign.SIGNALS["SIGTERM"])
        campaign.finish_run(process, (75,))
        process = start(*words)
    store.trigger = (*REQUESTS[args.during], args.seconds)
    output = campaign.finish_run(process, (0,))
    assert store.trigger is None
    assert "damaged" not in output
    assert campaign.outcome(folder) == expected
    print(f"An outage of {args.seconds:g} s during a {args.during} request lost nothing.")


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("where", choices=["local", "store", "outage"])
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--during", choices=REQUESTS, default="save")
    parser.add_argument("--seconds", type=float, default=120)
    args = parser.parse_args()
    os.environ["ORPO_EXP_CACHE"] = str(scratch / "cache")
    store = None if args.where == "local" else isolate()
    job = (
        tiny.write_model(scratch / "model", "llama"),
        write_jsonl(scratch / "pairs.jsonl", tiny.make_pairs(28)),
    )
    campaign.finish_run(start(*arguments(scratch / "whole", *job, campaign.SETTINGS)), (0,))
    expected = campaign.outcome(campaign.LocalFolder(scratch / "whole"))
    if store and args.where == "outage":
        return outage(args, store, job, expected)
    chance, struck, runs = random.Random(args.seed), Counter[str](), 0
    while struck.total() < args.faults:
        runs += 1
        name, kinds = f"run_{runs}", campaign.STORE_FAULTS if store else campaign.LOCAL_FAULTS
        folder = (
            campaign.StoreFolder(store, name) if store else campaign.LocalFolder(scratch / name)
        )
        faults = chance.choices(kinds, k=min(12, args.faults - struck.total()))
        struck += campaign.run_under_faults(folder, *job, expected, faults, chance.random())
        print(
            f"{runs} run(s) ended whole, after {struck.total()} faults: {dict(struck)}",
            flush=True,
        )
    return None


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
