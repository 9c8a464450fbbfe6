"""From packed rows to each token's log-probability, and on to the scores that a loss reads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from orpo_exp.kernels.logprobs import target_logprobs
from orpo_exp.losses import LossConfig
from orpo_exp.losses.groups import AnswerScores, gather
from orpo_exp.models.decoder import Decoder
from orpo_exp.training.gradients import Forward
from orpo_exp.training.packed.pack import PackedRows
from orpo_exp.trees.example import Role
from orpo_exp.types import Array, TokenRows


class Outputs(NamedTuple):
    logprobs: jax.Array  # [rows, length], 0 where not wanted; a reward model's are its scores
    is_first_guess: jax.Array  # [rows, length]
    loads: jax.Array | None  # [layers, experts]


def run_model(
    model: Decoder,
    inputs: TokenRows,
    targets: Array,
    wanted: Array,
    open_states: int,
    uses: "Array | None" = None,
) -> Outputs:
    """`targets`, `wanted` and `uses` are [rows, length]."""
    if encoder := model.spec.encoder:
        tokens = jnp.where(inputs.positions == 0, encoder.start_id, inputs.tokens)
        inputs = inputs._replace(tokens=tokens)
    hidden, loads = model.with_loads(inputs, uses, open_states)
    if model.spec.score_head:
        return Outputs(model.rewards(hidden), jnp.zeros(targets.shape), loads)
    found = target_logprobs(hidden, model.head_weight, targets, wanted, model.spec.logit_cap)
    return Outputs(*found, loads)


def packed_forward(model: Decoder, rows: PackedRows, loss: LossConfig) -> Forward:
    in_answer = _answer_masks(rows)  # [rows, answers, length]
    if model.spec.score_head:  # An answer's score is that of its last slot.
        in_answer &= jnp.arange(in_answer.shape[-1]) == rows.answer_ends[..., None]
    in_nll = (rows.nll_weights * loss.in_scope).sum(axis=-1)
    wanted = in_answer.any(axis=1) | (in_nll > 0)
    outputs = run_model(model, rows.inputs, rows.targets, wanted, rows.open_states, rows.uses)

    by_answer = jnp.where(in_answer, outputs.logprobs[:, None], 0)
    tokens = None
    if loss.needs_tokens:  # A stable sort moves each answer's tokens to the front, in order.
        tokens = jnp.take_along_axis(by_answer, jnp.argsort(~in_answer, axis=-1), axis=-1)
    answers = AnswerScores(by_answer.sum(axis=-1), in_answer.sum(axis=-1, dtype="float32"), tokens)
    nll_sums = -(in_nll * outputs.logprobs).sum(axis=1)
    correct = (rows.nll_weights[..., Role.ANSWER] * outputs.is_first_guess).sum(axis=1)
    by_row = jax.vmap(gather)(answers, rows.groups, nll_sums, correct)
    scores = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]) if x.ndim > 1 else x.sum(), by_row)
    return Forward(scores, rows.groups.weights.reshape(-1), outputs.loads)


def _answer_masks(rows: PackedRows) -> jax.Array:
    """An answer's slots are those that its last one sees, from its first position on."""
    ends, starts = rows.answer_ends[..., None], rows.answer_starts[..., None]
    until, positions = rows.inputs.visible_until[:, None], rows.inputs.positions[:, None]
    return (jnp.arange(until.shape[-1]) <= ends) & (ends < until) & (positions >= starts)
