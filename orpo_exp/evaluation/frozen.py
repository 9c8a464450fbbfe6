"""A model that is only run. Its weights are held in the compute type, or quantised."""

from dataclasses import asdict
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from orpo_exp.config.settings import Config
from orpo_exp.hf.continuing import check_adapter
from orpo_exp.hf.folder import ModelFolder
from orpo_exp.hf.weights import load_params
from orpo_exp.models.architecture import Architecture
from orpo_exp.models.lora import Lora
from orpo_exp.parallel.mesh import make_mesh
from orpo_exp.training.fit import inference_mesh
from orpo_exp.training.setup import is_fused
from orpo_exp.training.state import default_dtype
from orpo_exp.types import Weights


class Frozen(NamedTuple):
    architecture: Architecture
    mesh: Mesh
    weights: Weights


def load_frozen(config: Config, folder: ModelFolder, held_as: str | None) -> Frozen:
    nothing_trained = Lora(1, 1.0, (), held_as)
    architecture, mesh = for_inference(config, folder, nothing_trained)
    check_adapter(folder)
    return Frozen(architecture, mesh, ({}, load_params(folder, architecture.shapes(mesh)[1])))


def for_inference(
    config: Config, folder: ModelFolder, lora: Lora | None
) -> tuple[Architecture, Mesh]:
    mesh = make_mesh(**asdict(config.mesh))
    if config.mesh.is_auto:
        mesh = inference_mesh(folder.spec, jax.devices())
    dtype, fused = config.model.dtype or default_dtype(), is_fused(config, folder, jax.devices()[0])
    return Architecture(folder.spec, dtype, lora=lora, fused_attention=fused), mesh
