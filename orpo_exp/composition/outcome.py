"""How a job ends in a terminal: one short message, and an exit status."""

import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

from orpo_exp.composition.explain import readable_errors
from orpo_exp.console import complain
from orpo_exp.errors import EXIT_FAILED, EXIT_INTERRUPTED, Interrupted, explain


class Outcome(NamedTuple):
    exit_status: int
    message: str = ""


def reporting_errors(action: Callable[[], object]) -> Outcome:
    try:
        with readable_errors():
            action()
    except (Interrupted, KeyboardInterrupt) as stop:
        complain(str(explain(stop)))
        return Outcome(EXIT_INTERRUPTED)
    except Exception as error:
        if (message := explain(error)) is None:
            traceback.print_exc()
            message = "This is a fault in orpo-exp. Please report it, with the lines above."
        complain(f"Error: {message}")
        return Outcome(EXIT_FAILED, message)
    return Outcome(0)


def _report_thread_fault(fault: threading.ExceptHookArgs) -> None:
    if fault.exc_value is None or explain(fault.exc_value) is None:
        threading.__excepthook__(fault)


def _report_callback_fault(fault: "sys.UnraisableHookArgs") -> None:
    """After one write fails, TensorStore's others end with nobody left to tell."""
    if str(fault.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(fault)


def quieten_libraries() -> None:
    for name in ("huggingface_hub", "datasets"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # A failed save is reported once, in the main thread. Orbax would also dump it from its own.
    for name in ("absl", "asyncio", "gcsfs"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    threading.excepthook, sys.unraisablehook = _report_thread_fault, _report_callback_fault
    for variable in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "DATASETS_VERBOSITY"):
        os.environ.setdefault(variable, "error")
