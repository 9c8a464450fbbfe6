"""Generation's compiled programs. Each answer in progress has a slot, with its own cache.

Shapes: s slots, p prompts.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from orpo_exp.inference.sampling import pick
from orpo_exp.kernels.mask import Mask
from orpo_exp.models.architecture import Architecture
from orpo_exp.models.attention import Memory
from orpo_exp.parallel.mesh import constrain, sharding
from orpo_exp.types import Prompts, Weights

NONE = -1


class Context(NamedTuple):
    """What the model has read. In `past` and `memory` the rows come second, after the layers."""

    past: list[Any]  # By stack.
    memory: tuple[jax.Array, ...] | None  # An encoder's keys and values.
    hidden: jax.Array  # [rows, width], after the last token
    positions: jax.Array  # [rows], of the next token
    prompt_lengths: jax.Array  # [rows]


class Slots(NamedTuple):
    context: Context
    names: jax.Array  # [s, 2]: the row and the sample number, which decide the draws
    room: jax.Array  # [s], the tokens that each may still write; 0 once it has finished
    counts: jax.Array  # [s], those that it has written
    answers: jax.Array  # [s, max_tokens]


class Rules(NamedTuple):
    end_ids: Any  # [ends]
    seed: Any
    temperature: Any  # None is greedy.
    top_p: Any
    most_steps: Any  # Before the host hears again.


class SlotPrograms:
    def __init__(self, architecture: Architecture, mesh: Mesh) -> None:
        self.prefill = jax.jit(partial(_prefill, architecture))
        self.init_cache = jax.jit(
            partial(_init_cache, architecture, mesh), static_argnums=(0, 1, 2)
        )
        self.insert = jax.jit(_insert, donate_argnums=0)
        self.decode = jax.jit(partial(_decode, architecture), donate_argnums=1)
        self.compact = jax.jit(_compact)
        self.progress = jax.jit(lambda *arrays: arrays, out_shardings=sharding(mesh))


def _prefill(
    architecture: Architecture, weights: Weights, tokens: jax.Array, lengths: jax.Array
) -> Context:
    """`tokens`, [p, width], has filler on the right."""
    model, memory, filled = architecture.bind(*weights), None, lengths
    if encoder := architecture.spec.encoder:
        span, places = _prompt_span(lengths, tokens.shape[1])
        memory = model.encode(Prompts(tokens, places, span, span), places[:, :1])
        tokens, filled = jnp.full((len(tokens), 1), encoder.start_id), jnp.ones_like(lengths)
    places = jnp.tile(jnp.arange(tokens.shape[1]), (len(tokens), 1))
    # A prompt's tokens stay in sight after the row ends. Filler sees them, but nothing sees it.
    until = jnp.where(places < filled[:, None], tokens.shape[1] + 1, places + 1)
    hidden, traces = model.decode(tokens, Mask(places, until, places, places), memory, keep=True)
    past, last = [trace.entries for trace in traces], hidden[jnp.arange(len(tokens)), filled - 1]
    return _placed(Context(past, memory and memory.entries, last, filled, lengths))


def _prompt_span(lengths: jax.Array, width: int) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """For an encoder: every query sees each real token. And the tokens' positions."""
    places = jnp.tile(jnp.arange(width), (len(lengths), 1))
    return (jnp.zeros_like(places), (places < lengths[:, None]) * width), places


def _init_cache(architecture: Architecture, mesh: Mesh, count: int, width: int, most: int) -> Slots:
    """For prompts of up to `width` tokens, and answers of up to `most`."""

    def grown(like: Any, axis: int = 0, room: int = 0) -> jax.Array:
        shape = list(like.shape)
        shape[axis] += room
        return jnp.zeros(shape, like.dtype)

    zeros = jnp.zeros(count, jnp.int32)
    prompts = (architecture.shapes(mesh), jnp.zeros((count, width), jnp.int32), zeros)
    like = jax.eval_shape(partial(_prefill, architecture), *prompts)
    context = jax.tree.map(grown, like)
    for kind, stack in enumerate(architecture.spec.stacks):
        if stack.spec.delta is None:  # Keys and values grow with the answer, and a state doesn't.
            context.past[kind] = jax.tree.map(partial(grown, axis=-2, room=most), like.past[kind])
    answers = jnp.full((count, most), NONE, jnp.int32)
    return Slots(_placed(context), jnp.zeros((count, 2), jnp.uint32), zeros, zeros, answers)


def _insert(
    slots: Slots,
    read: Context,
    prompt: jax.Array,
    slot: jax.Array,
    name: jax.Array,
    room: jax.Array,
) -> Slots:
    """Copies one of the prompts that were read into a slot. What lies beyond it is never seen."""

    def copy(axis: int, target: jax.Array, source: jax.Array) -> jax.Array:
        own = jax.lax.dynamic_slice_in_dim(source, prompt, 1, axis)
        at = [slot if n == axis else 0 for n in range(target.ndim)]
        return jax.lax.dynamic_update_slice(target, own, at)

    return Slots(
        _by_row(copy, slots.context, read),
        slots.names.at[slot].set(name),
        slots.room.at[slot].set(room),
        slots.counts.at[slot].set(0),
        slots.answers.at[slot].set(NONE),
    )


def _compact(slots: Slots, kept: jax.Array) -> Slots:
    context = _by_row(lambda axis, x: jnp.take(x, kept, axis, mode="clip"), slots.context)
    return Slots(context, *(x[kept] for x in slots[1:]))


def _by_row(function: Any, *contexts: Context) -> Context:
    """`function` takes the axis of the rows, and then an array of each context."""
    layered = jax.tree.map(partial(function, 1), *(context[:2] for context in contexts))
    others = jax.tree.map(partial(function, 0), *(context[2:] for context in contexts))
    return _placed(Context(*layered, *others))


def _placed(context: Context) -> Context:
    def place(x: jax.Array) -> jax.Array:
        return constrain(x, None, "rows", "heads" if x.ndim == 5 else None, *[None] * (x.ndim - 3))

    return context._replace(past=jax.tree.map(place, context.past))


def _decode(architecture: Architecture, weights: Weights, slots: Slots, rules: Rules) -> Slots:
    """Writes tokens until an answer finishes, so that its slot can take another."""
    model, busy, each = (
        architecture.bind(*weights),
        (slots.room > 0).sum(),
        jnp.arange(len(slots.room)),
    )

    def draw(logits: jax.Array, name: jax.Array, count: jax.Array) -> jax.Array:
        key = jax.random.key(rules.seed)
        for number in (name[0], name[1], count):
            key = jax.random.fold_in(key, number)
        return pick(logits, key, rules.temperature, rules.top_p)

    def add_token(loop: tuple[jax.Array, Slots]) -> tuple[jax.Array, Slots]:
        steps, (context, names, room, counts, answers) = loop
        logits, going = model.logits(context.hidden[:, None])[:, 0], room > 0
        is_greedy = rules.temperature is None
        tokens = logits.argmax(axis=-1) if is_greedy else jax.vmap(draw)(logits, names, counts)
        answers = answers.at[each, counts].set(jnp.where(going, tokens, NONE), mode="drop")
        room = jnp.where(going & ~jnp.isin(tokens, rules.end_ids), room - 1, 0)
        return steps + 1, Slots(
            follow(context, tokens, going), names, room, counts + going, answers
        )

    def follow(context: Context, tokens: jax.Array, going: jax.Array) -> Context:
        past, remembered, _, positions, prompt_lengths = context
        length = max((x.keys.shape[-2] for x in past if hasattr(x, "keys")), default=1)
        places, own, memory = jnp.tile(jnp.arange(length), (len(each), 1)), positions[:, None], None
        if remembered is not None:
            span, at = _prompt_span(prompt_lengths, remembered[0].shape[2])
            memory = Memory(remembered, Mask(*span, own, at))
        mask = Mask(jnp.zeros_like(places), (places <= own).astype(int), own, places)
        hidden, traces = model.decode(tokens[:, None], mask, memory, past, keep=True)
        past = [old.extended(new.entries, positions) for old, new in zip(past, traces, strict=True)]
        return _placed(Context(past, remembered, hidden[:, 0], positions + going, prompt_lengths))

    def goes_on(loop: tuple[jax.Array, Slots]) -> jax.Array:
        return (loop[0] < rules.most_steps) & ((loop[1].room > 0).sum() == busy)

    return jax.lax.while_loop(goes_on, add_token, (jnp.int32(0), slots))[1]
