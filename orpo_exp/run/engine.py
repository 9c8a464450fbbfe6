"""Fits the model and the data to the devices: compute type, microbatch size and layout."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from orpo_exp.config import Config
from orpo_exp.console import notice
from orpo_exp.data.pack import round_up
from orpo_exp.layouts import LAYOUTS, Layout
from orpo_exp.mesh import row_count
from orpo_exp.models.decoder import Architecture
from orpo_exp.models.spec import DecoderSpec
from orpo_exp.state import default_dtype

_KEPT_BYTES = 3 * 2**30  # Beyond this much a device, `auto` recomputes whole layers.


def make_layout(
    config: Config, spec: DecoderSpec, mesh: Mesh, lengths: np.ndarray, batch_size: int
) -> Layout:
    """`lengths` is [examples, 3], for every example that will come, `batch_size` at a time."""
    slots = lengths.sum(axis=1) - 1
    if config.train.layout == "padded":
        slots = 2 * (lengths[:, 0] + lengths[:, 1:].max(axis=1))
    longest, asked = int(slots.max()), config.train.microbatch_tokens
    if asked is not None and asked < longest:
        notice(
            f"train.microbatch_tokens={asked} is below the longest pair's {longest} slots. A pair "
            "is never split, so it is raised for the microbatches that need more."
        )
    limit = asked or (1024 if jax.default_backend() == "cpu" else 4096)
    # Rows much longer than a device's share of a step would only hold filler.
    usual_share = batch_size * slots.mean() / row_count(mesh)
    limit = min(limit, round_up(max(longest, int(1.25 * usual_share))))

    dtype, remat = config.model.dtype or default_dtype(), config.train.remat
    if remat == "auto":
        kept_values = spec.layers * max(limit, longest) * (5 * spec.width + 2 * spec.mlp_width)
        remat = "light" if kept_values * jnp.dtype(dtype).itemsize <= _KEPT_BYTES else "full"
    architecture = Architecture(spec, dtype, remat)
    return LAYOUTS[config.train.layout](architecture, mesh, config.loss.config, limit, lengths)
