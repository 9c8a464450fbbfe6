"""Tries a loss before a run begins, so that a mistake in it costs seconds."""

from functools import partial

import jax
import numpy as np

from orpo_exp import registry
from orpo_exp.config.settings import LossSettings
from orpo_exp.config.validation import unknown_key
from orpo_exp.console import warn
from orpo_exp.errors import OrpoError, UserCodeError
from orpo_exp.losses import LossConfig, loss_shares
from orpo_exp.types import Scores, Totals

_PAIRS = 6


def check_loss_settings(settings: LossSettings) -> None:
    """Against the function's signature. It starts no device."""
    loss, setting = LossConfig.of(settings), f"loss.name={settings.name}"
    if settings.beta == 0 and loss.flag("NEEDS_POSITIVE_BETA", False):
        raise OrpoError(f"loss.beta=0 is not valid for loss={loss.name}. Use a number above 0.")
    parameters = dict(list(registry.parameters(loss.function).items())[2:])
    if not registry.takes(loss.function, "beta"):
        raise OrpoError(f"{setting} takes no beta. Define it as (scores, totals, *, beta).")
    for name, value in settings.options.items():
        if not registry.takes(loss.function, name):
            raise unknown_key(f"loss.{name}", [f"loss.{other}" for other in parameters])
        item = parameters.get(name)
        wants_number = item and (type(item.default) is float or item.annotation == float | None)
        if wants_number and not (type(value) in (int, float) and np.isfinite(value)):
            raise OrpoError(f"loss.{name}={value} is not valid. Use a number.")
    for name, item in parameters.items():
        is_required = item.default is item.empty and item.kind not in (
            item.VAR_KEYWORD,
            item.VAR_POSITIONAL,
        )
        if is_required and name not in ("beta", *settings.options):
            raise OrpoError(f"{setting} needs the option {name}. Add +loss.{name}=...")


def check_shares(loss: LossConfig, beta: float) -> None:
    """A step must not depend on its microbatches, so a split's shares must add up to the whole."""
    shares = partial(
        jax.jit(partial(loss_shares, loss.compiled_part)), hyperparams=loss.hyperparams(beta)
    )
    totals, places = Totals(*np.array([_PAIRS, 90, 40], np.float32)), np.arange(_PAIRS)
    try:
        whole, *parts = (
            shares(_made_up_scores(kept, loss.needs_reference), totals)
            for kept in (places >= 0, places[:4] < 2, np.pad(places >= 2, (0, 3)))
        )
    except UserCodeError as error:
        if "NoneType" in str(error) or "ref_chosen_logps" in str(error):
            error.args = (f"{error} To get scores.reference, set NEEDS_REFERENCE = True there.",)
        raise
    for name, value in whole.items():
        added = sum(float(part[name]) for part in parts)
        if np.isclose(added, float(value), rtol=1e-3, atol=1e-5, equal_nan=True):
            continue
        fault = (
            f"'{name}' of loss.name={loss.name} changes with how a step is split into microbatches,"
            " or with their filler. Return one value a pair, from that pair alone. Or sum where"
            " scores.is_pair is true, and divide by totals.pairs."
        )
        if name == "loss":
            raise OrpoError(fault)
        warn(fault)


def _made_up_scores(is_pair: np.ndarray, has_reference: bool) -> Scores:
    """Filler is all zeros, and its amount varies, as in real microbatches."""
    random, kept = np.random.RandomState(0), is_pair[:, None].astype(np.float32)
    drawn = random.uniform(0.5, 3, (len(kept), 3, 2)).astype(np.float32).swapaxes(0, 1) * kept
    logps, start, lengths = -drawn[0], -drawn[1], np.round(4 * drawn[2])
    nll_sum, reference = -logps[:, 0] @ lengths[:, 0], start * lengths if has_reference else None
    return Scores(
        logps[:, 0], logps[:, 1], is_pair, nll_sum, np.asarray(kept.sum()), lengths, reference
    )
