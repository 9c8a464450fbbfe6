"""The experts' and the delta rule's kernels against their definitions, on seeded random rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from orpo_exp.kernels.delta import Steps, delta_rule
from orpo_exp.kernels.experts import run_experts
from orpo_exp.kernels.mask import causal_mask
from orpo_exp.kernels.quantized import NF4, quantize
from orpo_exp.training.packed.pack import pack
from orpo_exp.training.packed.row_plan import Microbatch, Shape
from orpo_exp.types import Example


def dense(x, chosen, shares, weights, activation):
    gate, up, down = (w[chosen] for w in weights)
    hidden = activation(jnp.einsum("ti,tkoi->tko", x, gate)) * jnp.einsum("ti,tkoi->tko", x, up)
    return jnp.einsum("tki,tkoi,tk->to", hidden, down, shares)


@pytest.mark.parametrize(("tokens", "favoured"), [(1, 0), (70, 0), (70, 99)])
def test_no_token_is_dropped_however_uneven_the_load(tokens, favoured):
    random = np.random.RandomState(tokens)
    chosen = np.argsort(random.normal(size=(tokens, 5)) - favoured * np.eye(5)[3])[:, :2]
    shapes = [(tokens, 6), (tokens, 2), (5, 7, 6), (5, 7, 6), (5, 6, 7)]
    x, shares, *weights = (random.normal(size=shape).astype("f4") for shape in shapes)

    def results(function):
        def total(x, shares, weights):
            found = function(x, jnp.array(chosen), shares, weights, jax.nn.silu)
            return jnp.sin(found / 20).sum(), found

        return jax.tree.leaves(jax.jit(jax.grad(total, (0, 1, 2), True))(x, shares, tuple(weights)))

    for ours, theirs in zip(results(run_experts), results(dense), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)


_delta_rule = jax.jit(delta_rule)


@pytest.mark.parametrize("seed", range(12))
def test_a_state_starts_afresh_at_each_pair_and_forks_after_the_prompt(seed):
    random = np.random.RandomState(seed)
    # These lengths put starts and forks on the chunks' edges, beside them and between them.
    lengths = random.choice([1, 2, 3, 31, 63, 64, 65, 130], (3, 3))
    examples = [Example(*(np.ones(n, int) for n in row)) for row in lengths]
    rows = pack(examples, Microbatch(Shape(1170), [[0, 1, 2]])).inputs
    query, key, value = random.normal(0, 0.4, (3, 1, 1170, 2, 4)).astype("f4")
    fading, rate = random.uniform(0, 1, (2, 1, 1170, 2)).astype("f4")
    found, _ = _delta_rule(Steps(query, key, value, -fading / 50, rate), rows.visible_until)

    parents, states, at = [], {-1: np.zeros((2, 4, 4))}, 0
    for prompt, *answers in lengths:
        fork = at + prompt - 2 if prompt > 1 else -1
        for before, count in ((-1, prompt - 1), (fork, answers[0]), (fork, answers[1])):
            parents += [before, *range(at, at + count - 1)][:count]
            at += count
    assert causal_mask(rows).parents()[0, :at].tolist() == parents
    for n, parent in enumerate(parents):
        state = states[parent] * np.exp(-fading[0, n] / 50)[:, None, None]
        change = rate[0, n][:, None] * (value[0, n] - np.einsum("hk,hkv->hv", key[0, n], state))
        states[n] = state + key[0, n][:, :, None] * change[:, None]
    expected = [np.einsum("hk,hkv->hv", query[0, n], states[n]) for n in range(at)]
    np.testing.assert_allclose(np.asarray(found)[0, :at], expected, atol=1e-4)


def test_nf4_has_qloras_levels():
    published = {0: -1.0, 1: -0.6961928, 6: -0.0910500, 7: 0.0, 8: 0.0795803, 14: 0.7229568}
    np.testing.assert_allclose(NF4[list(published)], list(published.values()), atol=1e-6)


@pytest.mark.parametrize(("kind", "levels"), [("nf4", NF4), ("int8", np.arange(-127, 128) / 127)])
def test_each_weight_becomes_its_blocks_nearest_level(kind, levels):
    blocks = np.random.RandomState(0).normal(size=(3, 2, 64)).astype("f4")
    blocks[0, 1] = 0
    options = np.abs(blocks).max(axis=-1)[..., None, None] * levels
    found = jax.device_put(quantize(blocks.reshape(3, 128), kind, 64))[...].reshape(blocks.shape)
    nearest = np.abs(options - blocks[..., None]).min(axis=-1)
    np.testing.assert_allclose(np.abs(found - blocks), nearest, atol=1e-6)
