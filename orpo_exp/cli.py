"""`python -m orpo_exp`."""

import logging
import os
import re
import shlex
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from orpo_exp import hosts, stopping, sweep
from orpo_exp.allocator import release_memory
from orpo_exp.compose import preset_names, protect, readable_errors, to_config
from orpo_exp.console import say
from orpo_exp.errors import EXIT_FAILED, EXIT_INTERRUPTED, Interrupted, OrpoError, explain
from orpo_exp.paths import as_path, conf_folder
from orpo_exp.run.inputs import Job
from orpo_exp.run.tasks import run_job
from orpo_exp.sweep.sweeper import Outcome
from orpo_exp.trackers import Trial

_HELP = """\
orpo-exp tunes a Hugging Face language model on chosen and rejected answers, with ORPO.

  python -m orpo_exp                                       the demo: a few minutes on a CPU
  python -m orpo_exp task=inspect data.path=pairs.csv      see your data as the model will
  python -m orpo_exp data.path=pairs.csv model.path=NAME   train on it
  python -m orpo_exp task=eval data.path=pairs.csv model.path=RUN/export
  python -m orpo_exp -m loss.beta=0.1,0.5                  a sweep, with a leaderboard and a report
  python -m orpo_exp task=report run_dir=RUN               review a run or a sweep again
  python -m orpo_exp task=plan model=mistral_7b plan.topology=v5e:4x4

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
    sweep.register()
    outcomes = []

    @hydra.main(str(conf_folder()), "config", version_base="1.3")
    def run(composed: DictConfig) -> Outcome:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return _run_trial(composed, arguments)
        outcomes.append(_reporting_errors(lambda: _run_alone(composed, arguments)))
        return outcomes[0]

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves its errors to us.
    outcomes.append(_reporting_errors(run))
    return max(outcome.exit_status for outcome in outcomes)


def _run_alone(composed: DictConfig, arguments: list[str]) -> None:
    if name := HydraConfig.get().runtime.choices.get("sweep"):
        raise OrpoError(f"sweep={name} needs -m: python -m orpo_exp -m sweep={name}")
    run_job(Job(to_config(composed), f"{_command(arguments)} run_dir={{run_dir}}"))


def _command(arguments: list[str]) -> str:
    kept = [argument for argument in arguments if not re.match(r"\+*run_dir=", argument)]
    return shlex.join(["python", "-m", "orpo_exp", *kept])


def _run_trial(composed: DictConfig, arguments: list[str]) -> Outcome:
    """Errors stop here, so that a failed trial frees its model and the sweep goes on."""
    _quieten_libraries()  # A launcher may have started a new process.
    if "trial" not in HydraConfig.get().sweeper:
        raise OrpoError("Other sweepers can't name or resume trials. Leave hydra/sweeper as it is.")
    trial, folder = Trial(**HydraConfig.get().sweeper.trial), as_path(composed.run_dir)
    if any(hosts.gather(stopping.requested.is_set())):
        return Outcome(EXIT_INTERRUPTED)
    say(f"\n== {folder.name}: {trial.label}")
    resume = f"{_command(arguments)} run_dir={shlex.quote(str(folder.parent))}"
    outcome = _reporting_errors(lambda: run_job(Job(to_config(composed), resume, trial)))
    if outcome.exit_status == EXIT_INTERRUPTED:
        stopping.requested.set()
    release_memory()
    return outcome


def _reporting_errors(action: Callable[[], object]) -> Outcome:
    try:
        with readable_errors():
            action()
    except (Interrupted, KeyboardInterrupt) as stop:
        print(explain(stop), file=sys.stderr)
        return Outcome(EXIT_INTERRUPTED)
    except Exception as error:
        if (message := explain(error)) is None:
            traceback.print_exc()
            message = "This is a fault in orpo-exp. Please report it, with the lines above."
        print(f"Error: {message}", file=sys.stderr)
        return Outcome(EXIT_FAILED, message)
    return Outcome(0)


def _report_thread_fault(fault: threading.ExceptHookArgs) -> None:
    if fault.exc_value is None or explain(fault.exc_value) is None:
        threading.__excepthook__(fault)


def _report_callback_fault(fault: "sys.UnraisableHookArgs") -> None:
    """After one write fails, TensorStore's others end with nobody left to tell."""
    if str(fault.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(fault)


def _quieten_libraries() -> None:
    for name in ("huggingface_hub", "datasets", "jax._src.xla_bridge", "matplotlib"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # A failed save is reported once, in the main thread. Orbax would also dump it from its own.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    threading.excepthook, sys.unraisablehook = _report_thread_fault, _report_callback_fault
    for variable in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "DATASETS_VERBOSITY"):
        os.environ.setdefault(variable, "error")


def help_text() -> str:
    """The keys are `config.yaml` itself, so the help can't fall behind it."""
    groups = sorted(path.name for path in conf_folder().iterdir() if path.is_dir())
    groups.remove("hydra")
    presets = "\n".join(f"  {group + ':':9}{', '.join(preset_names(group))}" for group in groups)
    text = (conf_folder() / "config.yaml").read_text(encoding="utf-8")
    lines = []
    for line in text[text.index("task:") : text.index("\nhydra:")].splitlines():
        setting, _, comment = line.partition("  # ")
        setting = re.sub(r"\$\{demo_or:(.*),(.*)\}", r"\2 (demo: \1)", setting.rstrip())
        setting = re.sub(r"\$\{new_name:\}", "<a new name>", setting)
        lines.append(f"  {setting:36} {comment}".rstrip())
    return _HELP.format(presets=presets, keys="\n".join(lines) + "\n")
