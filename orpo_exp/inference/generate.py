"""Generation with a key-value cache, greedy or sampled, as one compiled loop."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from orpo_exp.config.settings import GenerateSettings
from orpo_exp.kernels.mask import Mask
from orpo_exp.models.architecture import Architecture
from orpo_exp.models.blocks import Cache
from orpo_exp.parallel.mesh import sharding
from orpo_exp.parallel.programs import Programs
from orpo_exp.types import Prompts, Weights

_NONE = -1


def generate(
    programs: Programs,
    architecture: Architecture,
    mesh: Mesh,
    weights: Weights,
    prompts: Sequence[np.ndarray],
    end_ids: Sequence[int],
    settings: GenerateSettings,
    seed: int = 0,
) -> list[list[int]]:
    """Each answer has its end token, unless it ran out of room."""
    width = max(map(len, prompts))
    gaps = np.array([width - len(prompt) for prompt in prompts], np.int32)
    tokens = np.stack([np.pad(prompt, (width - len(prompt), 0)) for prompt in prompts])
    with jax.set_mesh(mesh):
        run = programs.get(_jit_generate, architecture, mesh, settings)
        answers = np.asarray(run(weights, tokens, gaps, np.array(end_ids), np.uint32(seed)))
    return [answer[answer != _NONE].tolist() for answer in answers]


def lower_generation(
    architecture: Architecture, mesh: Mesh, rows: int, width: int, settings: GenerateSettings
) -> Any:
    """The program for `rows` prompts of up to `width` tokens."""
    arrays = (np.zeros(shape, np.int32) for shape in ((rows, width), rows, 1))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        run = _jit_generate(architecture, mesh, settings)
        return run.lower(architecture.shapes(mesh), *arrays, np.uint32(0))


def _jit_generate(architecture: Architecture, mesh: Mesh, settings: GenerateSettings) -> Any:
    def answer_prompts(
        weights: Weights, tokens: jax.Array, gaps: jax.Array, end_ids: jax.Array, seed: jax.Array
    ) -> jax.Array:
        """`tokens`, [rows, width], has `gaps` of filler on the left. Gives [rows, max_tokens]."""
        model, rows = architecture.bind(*weights), len(tokens)
        prompts = None
        if encoder := architecture.spec.encoder:
            prompts = _for_encoder(tokens, gaps)
            tokens, gaps = jnp.full((rows, 1), encoder.start_id), jnp.zeros_like(gaps)
        memory = model.encode(prompts, jnp.zeros((rows, 1), int))
        width = tokens.shape[1]
        slots = jnp.tile(jnp.arange(width + settings.max_tokens), (rows, 1))
        positions, is_real = jnp.maximum(slots - gaps[:, None], 0), slots >= gaps[:, None]

        def read(new: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
            """The logits after `new`, [rows, count], and the cache with it."""
            count = new.shape[1]
            own = jax.lax.dynamic_slice_in_dim(positions, cache.filled, count, axis=1)
            mask = Mask(slots - cache.filled, is_real * count, own, positions)
            hidden, entries = model.decode(new, mask, memory, cache)
            assert entries is not None
            return model.logits(hidden[:, -1:])[:, 0], Cache(entries, cache.filled + count)

        def add_token(loop: tuple) -> tuple:
            going, answers, logits, cache = loop
            done = cache.filled - width
            picked = _pick(logits, jax.random.fold_in(jax.random.key(seed), done), settings)
            answers = answers.at[:, done].set(jnp.where(going, picked, _NONE))
            going &= ~jnp.isin(picked, end_ids) & (done + 1 < room)
            return going, answers, *read(picked[:, None], cache)

        room = jnp.minimum(settings.max_tokens, architecture.spec.max_positions - width + gaps)
        empty = jnp.full((rows, settings.max_tokens), _NONE)
        start = (room > 0, empty, *read(tokens, model.empty_cache(*slots.shape)))
        return jax.lax.while_loop(lambda loop: loop[0].any(), add_token, start)[1]

    return jax.jit(answer_prompts, out_shardings=sharding(mesh))


def _for_encoder(tokens: jax.Array, gaps: jax.Array) -> Prompts:
    positions = jnp.arange(tokens.shape[1]) - gaps[:, None]
    everyone = (jnp.zeros_like(positions), (positions >= 0) * tokens.shape[1])
    return Prompts(tokens, positions, everyone, everyone)


def _pick(logits: jax.Array, key: jax.Array, settings: GenerateSettings) -> jax.Array:
    """[rows, vocabulary] to [rows]."""
    if not settings.temperature:
        return logits.argmax(axis=-1)
    logits /= settings.temperature
    if settings.top_p < 1:  # The fewest likeliest tokens that hold that much probability.
        ranked = -jnp.sort(-logits)
        shares = jax.nn.softmax(ranked)
        kept = jnp.where(shares.cumsum(axis=-1) - shares < settings.top_p, ranked, jnp.inf)
        logits = jnp.where(logits >= kept.min(axis=-1, keepdims=True), logits, -jnp.inf)
    return jax.random.categorical(key, logits)
