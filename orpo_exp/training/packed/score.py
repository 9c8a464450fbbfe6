"""From rows of tokens to per-pair scores, in the packed layout."""

import jax
import jax.numpy as jnp

from orpo_exp.kernels.logprobs import target_logprobs
from orpo_exp.models.decoder import Decoder
from orpo_exp.types import CHOSEN, NO_SLOT, PARTS, PROMPT, REJECTED, PackedRows, Scores


def score_packed(model: Decoder, packed: PackedRows, scores_prompt: bool) -> Scores:
    """Pair `place` of row `row` is at index `row * length + place`; the rest is filler."""
    length = packed.slots.shape[1]
    wanted = packed.slots != NO_SLOT
    if not scores_prompt:
        wanted &= packed.slots % PARTS != PROMPT
    slots, inputs = jnp.where(wanted, packed.slots, NO_SLOT), packed.inputs
    if encoder := model.spec.encoder:
        tokens = jnp.where(inputs.positions == 0, encoder.start_id, inputs.tokens)
        inputs = inputs._replace(tokens=tokens)
    hidden, loads = model.with_loads(inputs, packed.slots != NO_SLOT)
    logprobs, first_guess = target_logprobs(
        hidden, model.head_weight, packed.targets, wanted, model.spec.logit_cap
    )

    def by_slot(values: jax.Array) -> jax.Array:
        """[rows, length] to [rows * length, PARTS]. No row has more pairs than slots."""
        add_up = jax.vmap(lambda row, slots: jax.ops.segment_sum(row, slots, length * PARTS))
        return add_up(values, slots).reshape(-1, PARTS)

    sums, counts = by_slot(logprobs), by_slot(jnp.asarray(wanted, jnp.float32))
    means = sums / jnp.maximum(counts, 1)
    return Scores(
        chosen_logps=means[:, CHOSEN],
        rejected_logps=means[:, REJECTED],
        is_pair=counts[:, CHOSEN] > 0,
        nll_sum=-(sums[:, PROMPT] + sums[:, CHOSEN]).sum(),
        correct=by_slot(first_guess)[:, CHOSEN].sum(),
        lengths=counts[:, CHOSEN:],
        reference=None if packed.reference is None else packed.reference.reshape(-1, 2),
        loads=loads,
    )
