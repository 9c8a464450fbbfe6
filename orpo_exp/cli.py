"""`python -m orpo_exp`."""

import logging
import os
import re
import shlex
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from orpo_exp.compose import preset_names, protect, readable_errors, to_config
from orpo_exp.console import say
from orpo_exp.errors import Interrupted, OrpoError, first_line
from orpo_exp.paths import conf_folder
from orpo_exp.run.inputs import Job
from orpo_exp.run.tasks import run_job

EXIT_FAILED, EXIT_INTERRUPTED = 1, 75

_HELP = """\
orpo-exp tunes a Hugging Face language model on chosen and rejected answers, with ORPO.

  python -m orpo_exp                                       the demo: a few minutes on a CPU
  python -m orpo_exp task=inspect data.path=pairs.csv      see your data as the model will
  python -m orpo_exp data.path=pairs.csv model.path=NAME   train on it
  python -m orpo_exp task=eval data.path=pairs.csv model.path=RUN/export
  python -m orpo_exp -m loss.beta=0.1,0.5                  one run for each value

Choose a preset with group=name. Add folders of your own presets with --config-dir.

{presets}

Set any key with key=value, such as optim.lr=2e-5 or train.batch_size=16.

{keys}
Exit status: 0 finished, 75 interrupted and resumable, 1 refused or failed.
--cfg job --resolve prints the config without running it. --hydra-help lists Hydra's flags."""


def main() -> int:
    arguments = sys.argv[1:]
    if {"-h", "--help"} & set(arguments):
        say(help_text())
        return 0
    _quieten_libraries()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sweeping = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    # Hydra's parser wants the overrides together, but a flag may be typed between them.
    in_order = sorted(arguments, key=lambda word: word.startswith("-") or "=" not in word)
    sys.argv[1:] = [protect(argument, sweeping) for argument in in_order]
    statuses: list[int] = []

    @hydra.main(str(conf_folder()), "config", version_base="1.3")
    def run(composed: DictConfig) -> None:
        # Caught here, so that a failed trial frees its model and the sweep goes on.
        statuses.append(_reporting_errors(lambda: run_job(_make_job(composed, arguments))))
        if statuses[-1] == EXIT_INTERRUPTED:
            raise SystemExit(EXIT_INTERRUPTED)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves its errors to us.
    status = _reporting_errors(run)
    if len(statuses) > 1:
        say(f"\n{statuses.count(0)} of {len(statuses)} trials finished.")
    return max([status, *statuses])


def _make_job(composed: DictConfig, arguments: list[str]) -> Job:
    runtime = HydraConfig.get()
    kept = [argument for argument in arguments if not re.match(r"\+*run_dir=", argument)]
    command = shlex.join(["python", "-m", "orpo_exp", *kept])
    if runtime.mode != RunMode.MULTIRUN:
        if sweep := runtime.runtime.choices.get("sweep"):
            raise OrpoError(f"sweep={sweep} needs -m: python -m orpo_exp -m sweep={sweep}")
        return Job(to_config(composed), f"{command} run_dir={{run_dir}}")
    trial = Path(runtime.runtime.output_dir)
    say(f"\nTrial {trial.name}: {' '.join(runtime.overrides.task)}")
    OmegaConf.update(composed, "run_dir", str(trial))
    resume = f"{command} run_dir={shlex.quote(str(trial.parent))}"
    return Job(to_config(composed), resume, sweep=trial.parent.name)


def _reporting_errors(action: Callable[[], object]) -> int:
    try:
        with readable_errors():
            action()
    except (Interrupted, KeyboardInterrupt) as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return EXIT_INTERRUPTED
    except OrpoError as error:
        message = str(error)
    except OSError as error:
        message = f"{first_line(error)}. Check the disk's space and permissions, and run again."
    except Exception as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            message = (
                "Out of memory. Lower train.microbatch_tokens or data.max_length, set "
                "train.remat=full, or use more devices."
            )
        else:
            traceback.print_exc()
            message = "This is a fault in orpo-exp. Please report it, with the lines above."
    else:
        return 0
    print(f"Error: {message}", file=sys.stderr)
    return EXIT_FAILED


def _quieten_libraries() -> None:
    for name in ("absl", "huggingface_hub", "datasets", "jax._src.xla_bridge"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for variable in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "DATASETS_VERBOSITY"):
        os.environ.setdefault(variable, "error")


def help_text() -> str:
    """The keys are `config.yaml` itself, so the help can't fall behind it."""
    groups = sorted(path.name for path in conf_folder().iterdir() if path.is_dir())
    presets = "\n".join(f"  {group + ':':9}{', '.join(preset_names(group))}" for group in groups)
    text = (conf_folder() / "config.yaml").read_text(encoding="utf-8")
    lines = []
    for line in text[text.index("task:") : text.index("\nhydra:")].splitlines():
        setting, _, comment = line.partition("  # ")
        setting = re.sub(r"\$\{demo_or:(.*),(.*)\}", r"\2 (demo: \1)", setting.rstrip())
        setting = re.sub(r"\$\{new_name:\}", "<a new name>", setting)
        lines.append(f"  {setting:36} {comment}".rstrip())
    return _HELP.format(presets=presets, keys="\n".join(lines) + "\n")
