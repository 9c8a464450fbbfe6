"""Fits the model and the data to the devices: compute type, LoRA, microbatch size and layout."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from orpo_exp import registry
from orpo_exp.config.settings import Config, LoraSettings
from orpo_exp.console import notice
from orpo_exp.hf.folder import ModelFolder
from orpo_exp.losses import LossConfig
from orpo_exp.losses.check import check_shares
from orpo_exp.models.architecture import Architecture
from orpo_exp.models.lora import Lora, pick_lora
from orpo_exp.parallel import hosts
from orpo_exp.parallel.mesh import row_count
from orpo_exp.parallel.programs import Programs
from orpo_exp.storage.paths import cache_folder
from orpo_exp.training.layout import Layout, Workload, default_microbatch_tokens
from orpo_exp.training.optimizers import Optimizer, checked_optimizer
from orpo_exp.training.packed.layout import PackedLayout
from orpo_exp.training.packed.row_plan import round_up
from orpo_exp.training.padded.layout import PaddedLayout
from orpo_exp.training.state import decay_mask, default_dtype

LAYOUTS: dict[str, type[Layout]] = {"packed": PackedLayout, "padded": PaddedLayout}
_KEPT_BYTES = 3 * 2**30  # Beyond this much a device, `auto` recomputes whole layers.


def make_layout(
    config: Config, model: ModelFolder, mesh: Mesh, workload: Workload, programs: Programs
) -> Layout:
    spec, platform = model.spec, mesh.devices.flat[0].platform
    loss = LossConfig.of(config.loss)
    if not loss.needs_pairs:
        workload = workload._replace(trained=workload.trained * [1, 1, 0])
    slots = _slots(config, workload.trained)
    longest, asked = int(slots.max()), config.train.microbatch_tokens
    if asked is not None and asked < longest:
        notice(
            f"train.microbatch_tokens={asked} is below the longest pair's {longest} slots. A pair "
            "is never split, so it is raised for the microbatches that need more."
        )
    limit = asked or default_microbatch_tokens(platform)
    # Rows much longer than a device's share of a step would only hold filler.
    usual_share = workload.batch_size * slots.mean() / row_count(mesh)
    limit = min(limit, round_up(max(longest, 1.25 * usual_share)))

    dtype, remat = config.model.dtype or default_dtype(platform), config.train.remat
    if remat == "auto":
        kept_values = spec.layers * max(limit, longest) * (5 * spec.width + 2 * spec.mlp_width)
        remat = "light" if kept_values * jnp.dtype(dtype).itemsize <= _KEPT_BYTES else "full"
    architecture = Architecture(spec, dtype, remat, lora_of(config.model.lora, model))
    optimizer = Optimizer()
    if config.task != "eval":
        params = architecture.shapes(mesh)[0]
        optimizer = checked_optimizer(config.optim, params, decay_mask(architecture, params))
    kind = LAYOUTS[config.train.layout]
    return kind(architecture, mesh, loss, limit, workload, optimizer, programs)


def check_loss(config: Config) -> None:
    """Ours have tests instead."""
    if not registry.is_built_in("loss.name", config.loss.name):
        check_shares(LossConfig.of(config.loss), config.loss.beta)


def _slots(config: Config, lengths: np.ndarray) -> np.ndarray:
    if config.train.layout == "padded":
        return 2 * (lengths[:, 0] + lengths[:, 1:].max(axis=1))
    return lengths.sum(axis=1) - 1


def lora_of(settings: LoraSettings, model: ModelFolder) -> Lora | None:
    present = Architecture(model.spec).parameters()
    return pick_lora(settings, model.family.weights(model.spec), present)


def with_device_defaults(config: Config) -> Config:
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
