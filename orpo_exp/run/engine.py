"""Fits the model and the data to the devices: compute type, LoRA, microbatch size and layout."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from orpo_exp import hosts
from orpo_exp.config import Config
from orpo_exp.console import notice
from orpo_exp.data.row_plan import round_up
from orpo_exp.hf.folder import ModelFolder
from orpo_exp.layouts import LAYOUTS, Layout, Workload
from orpo_exp.mesh import row_count
from orpo_exp.models.architecture import Architecture
from orpo_exp.models.lora import Lora, LoraSettings, pick_lora
from orpo_exp.paths import cache_folder
from orpo_exp.state import default_dtype

_KEPT_BYTES = 3 * 2**30  # Beyond this much a device, `auto` recomputes whole layers.


def make_layout(config: Config, model: ModelFolder, mesh: Mesh, workload: Workload) -> Layout:
    spec, platform = model.spec, mesh.devices.flat[0].platform
    if not config.loss.config.needs_pairs:
        workload = workload._replace(trained=workload.trained * [1, 1, 0])
    slots = _slots(config, workload.trained)
    longest, asked = int(slots.max()), config.train.microbatch_tokens
    if asked is not None and asked < longest:
        notice(
            f"train.microbatch_tokens={asked} is below the longest pair's {longest} slots. A pair "
            "is never split, so it is raised for the microbatches that need more."
        )
    limit = asked or (1024 if platform == "cpu" else 4096)
    # Rows much longer than a device's share of a step would only hold filler.
    usual_share = workload.batch_size * slots.mean() / row_count(mesh)
    limit = min(limit, round_up(max(longest, 1.25 * usual_share)))

    dtype, remat = config.model.dtype or default_dtype(platform), config.train.remat
    if remat == "auto":
        kept_values = spec.layers * max(limit, longest) * (5 * spec.width + 2 * spec.mlp_width)
        remat = "light" if kept_values * jnp.dtype(dtype).itemsize <= _KEPT_BYTES else "full"
    architecture = Architecture(spec, dtype, remat, lora_of(config.model.lora, model))
    return LAYOUTS[config.train.layout](architecture, mesh, config.loss.config, limit, workload)


def _slots(config: Config, lengths: np.ndarray) -> np.ndarray:
    if config.train.layout == "padded":
        return 2 * (lengths[:, 0] + lengths[:, 1:].max(axis=1))
    return lengths.sum(axis=1) - 1


def lora_of(settings: LoraSettings, model: ModelFolder) -> Lora | None:
    present = Architecture(model.spec).parameters()
    return pick_lora(settings, model.family.weights(model.spec), present)


def resolved(config: Config) -> Config:
    """With the defaults that depend on the devices filled in, as the run records them."""
    model, dtype = config.model, config.model.dtype or default_dtype()
    lora = model.lora
    if lora.rank:
        alpha, frozen_dtype = lora.alpha or 2.0 * lora.rank, lora.frozen_dtype or dtype
        lora = replace(lora, alpha=alpha, frozen_dtype=frozen_dtype)
    return replace(config, model=replace(model, dtype=dtype, lora=lora))


def use_compile_cache(config: Config) -> None:
    """JAX's own variable wins. It may name a bucket, which a new slice then starts from."""
    # On CPUs only process 0 finds its programs there, and they must be the same as the others'.
    is_uneven = hosts.count() > 1 and jax.default_backend() == "cpu"
    if is_uneven or not config.train.compile_cache:
        jax.config.update("jax_enable_compilation_cache", False)
    elif not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
