"""Weights & Biases. It is offline unless the user is logged in or asks, and it never prompts."""

import netrc
import os
from typing import Any
from urllib.parse import urlparse

from orpo_exp.console import say
from orpo_exp.errors import OrpoError
from orpo_exp.trackers import RunInfo, Tracker, TrackerSettings


class WandbTracker(Tracker):
    def __init__(self, run: Any) -> None:
        self.run = run
        # W&B drops rows whose own step goes back, as after a resume, so ours is a field.
        run.define_metric("step")
        for split in ("train", "eval"):
            run.define_metric(f"{split}/*", step_metric="step")

    def log(self, split: str, step: int, metrics: dict[str, float]) -> None:
        self.run.log({"step": step} | {f"{split}/{name}": value for name, value in metrics.items()})

    def finish(self, status: str) -> None:
        self.run.summary["status"] = status
        self.run.finish(exit_code=0 if status in ("finished", "interrupted") else 1)


def start(settings: TrackerSettings, run: RunInfo) -> Tracker:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Or even an offline run calls home.
    import wandb

    def chosen(value: str | None, variable: str, default: str | None) -> str | None:
        return value or os.environ.get(variable) or default

    try:
        mode = pick_mode(settings.mode, wandb.setup().settings)
        started = wandb.init(
            id=chosen(None, "WANDB_RUN_ID", run.id),
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=chosen(None, "WANDB_DIR", str(run.folder)),
            project=chosen(settings.project, "WANDB_PROJECT", "orpo-exp"),
            entity=settings.entity,
            name=chosen(settings.name, "WANDB_NAME", run.folder.name),
            group=chosen(settings.group, "WANDB_RUN_GROUP", run.sweep),
            tags=settings.tags or None,
            config=run.config,
            allow_val_change=True,  # A resumed run may have more steps, or another mesh.
            reinit="create_new",
            settings=wandb.Settings(
                silent=True,
                console="off",
                # W&B's system monitor asks cloud metadata addresses about the machine.
                x_disable_stats=not settings.system_stats,
                x_disable_meta=not settings.system_stats,
            ),
        )
    except (wandb.Error, ValueError) as error:
        raise OrpoError(
            f"W&B didn't start: {' '.join(str(error).split())[:300].rstrip('.')}. Check the "
            "tracker keys and WANDB_* variables, or use tracker.mode=offline or tracker=none."
        ) from error
    if mode == "online":
        say(f"W&B: {started.url}")
    elif started.offline:
        say(f"W&B is offline. To upload this run: wandb sync {os.path.dirname(started.dir)}")
    return WandbTracker(started)


def pick_mode(asked: str | None, theirs: Any) -> Any:
    """`theirs` are W&B's own settings, from its variables and files. They default to online."""
    mode = asked or theirs.mode
    if mode != "online" or _is_logged_in(theirs.base_url):
        return mode
    if asked or os.environ.get("WANDB_MODE"):
        raise ValueError("online needs a login, so run `wandb login` or set WANDB_API_KEY")
    return "offline"


def _is_logged_in(server: str) -> bool:
    """Looks where W&B's client looks. Asking the client could prompt, or contact its server."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        return urlparse(server).netloc in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
