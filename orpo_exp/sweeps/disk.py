"""What a sweep will take on disk, and the weights that `keep=best` removes."""

import math
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from orpo_exp.config.settings import Config
from orpo_exp.console import say, warn
from orpo_exp.errors import OrpoError
from orpo_exp.reporting.ranking import Leaderboard
from orpo_exp.reporting.write import write_run_report
from orpo_exp.storage.paths import in_bucket
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import Status
from orpo_exp.sweeps.halving import Rung

_OTHER_FILES = 5e6  # A report and a tokenizer, roughly.


class Size(NamedTuple):
    """Of one trial, in bytes."""

    paused: float
    least: float  # When finished. How many checkpoints it has can depend on the data and results.
    most: float


def trial_size(config: Config) -> Size:
    """From the model's config. It starts no device, which a launcher's processes may need."""
    import jax

    from orpo_exp.hf.continuing import continuing
    from orpo_exp.hf.folder import find_model
    from orpo_exp.models.architecture import Architecture, nested
    from orpo_exp.training.optimizers import find_optimizer
    from orpo_exp.training.setup import lora_of
    from orpo_exp.training.state import decay_mask

    model = find_model(config.model.path, config.model.revision, config.model.base_path)
    model, lora = continuing(model, config.model.lora)
    architecture = Architecture(model.spec, lora=lora_of(lora, model))
    shapes = {name: p.shape for name, p in architecture.parameters().items()}
    trained = {name: shape for name, shape in shapes.items() if not lora.rank or ".lora." in name}
    params = nested({name: jax.ShapeDtypeStruct(x, "float32") for name, x in trained.items()})
    opt_state = None
    with suppress(Exception):  # The trial itself explains what is wrong with a user's optimiser.
        optimizer, decays = find_optimizer(config.optim), decay_mask(architecture, params)
        opt_state = jax.eval_shape(lambda given: optimizer.init(given, decays), params)
    checkpoint = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((params, opt_state)))
    export = sum(map(math.prod, shapes.values())) * (4 if config.export.dtype == "float32" else 2)
    least, most = (checkpoint * n + export + _OTHER_FILES for n in _checkpoints(config))
    return Size(checkpoint + _OTHER_FILES, least, most)


def _checkpoints(config: Config) -> tuple[int, int]:
    """The fewest and the most that a finished trial has."""
    train, extra = config.train, config.export.step != "last"
    if not train.checkpoint_every:
        return 1, 1 + extra
    if train.steps is None:
        return 1, (train.keep_checkpoints or 3) + 1
    saved = math.ceil(train.steps / train.checkpoint_every)
    kept = min(saved, train.keep_checkpoints or saved)
    return 1 if train.patience else kept, kept + (kept < saved or extra)


def check_room(
    path: Path, sizes: Sequence[Size], seeds: int, rungs: Sequence[Rung], keep: str, at_once: bool
) -> None:
    """`sizes` are of all trials, and `at_once` says that none is removed until all have run."""
    mean, count = Size(*(sum(x) / len(sizes) for x in zip(*sizes, strict=True))), len(sizes)
    finished = min(count, rungs[-1].places * seeds) if rungs else count
    paused = count - finished

    def peak(size: float) -> float:
        if keep == "all":
            return finished * size + paused * mean.paused
        if at_once:
            return max(finished * size, count * mean.paused)
        waiting = min(count, (rungs[0].places + 1) * seeds) if rungs else 0
        return max(min(finished, 2 * seeds) * size, waiting * mean.paused)

    least, most = peak(mean.least), peak(mean.most)
    left = f", and end with {_span(mean.least, mean.most)}" * (keep == "best")
    free = math.inf if in_bucket(path) else shutil.disk_usage(path).free
    known = f" {_span(free)} is free." if free < math.inf else ""
    say(f"Disk: {count} trials will take an estimated {_span(least, most)}{left}.{known}")
    if most <= free:
        return
    free += sum(file.lstat().st_size for file in path.glob("trial_*/**/*"))
    remedies = ["hydra.sweeper.keep=best"] * (keep == "all") + ["train.keep_checkpoints=1"]
    remedy = f"Free some, choose another run_dir, or try {', '.join(remedies)} or LoRA."
    if least > free:
        raise OrpoError(f"The sweep needs {_span(least)}, and {path} has {_span(free)}. {remedy}")
    if most > free:
        warn(f"the sweep may not fit. {remedy}")


def _span(*sizes: float) -> str:
    texts = (f"{n / 1e9:,.1f} GB" if n >= 1e9 else f"{n / 1e6:.0f} MB" for n in sizes)
    return " to ".join(dict.fromkeys(texts))


def remove_weights(folder: RunFolder) -> None:
    if folder.summary.is_training_run and (
        folder.base.exists() or not folder.summary.weights_removed
    ):
        write_run_report(folder, has_charts=False)
        folder.remove_weights()


def remove_losers(board: Leaderboard, is_last: bool) -> None:
    """Until the last call, a setting with trials to come may yet win, and keeps them all."""
    over, winner = (Status.FINISHED, Status.PRUNED, Status.DIVERGED), board.winner
    if winner is None or winner.summary.weights_removed:  # The user must be left with a model.
        return
    for setting in board.settings:
        runs = [standing.run for standing in setting.standings]
        if is_last or all(run.status in over for run in runs):
            for run in runs:
                if run not in board.winners and run.status in over:
                    remove_weights(run.folder)
