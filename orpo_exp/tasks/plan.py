"""`task=plan`: compiles the real step for a TPU slice, with no weights and no TPU."""

import math
import os
import re
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from orpo_exp.config.settings import Config, PlanSettings
from orpo_exp.console import say
from orpo_exp.errors import OrpoError, first_line, is_out_of_memory
from orpo_exp.hf.folder import ModelFolder, find_model
from orpo_exp.models.architecture import Architecture
from orpo_exp.parallel.mesh import make_mesh
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import Status
from orpo_exp.tasks.inputs import pick_max_length
from orpo_exp.tasks.job import Job
from orpo_exp.training.layout import Layout, Workload
from orpo_exp.training.memory import GIB, advice, resident_gib
from orpo_exp.training.setup import make_layout

# What a program may use: a device's memory, less what the runtime keeps.
_LIMIT_GIB = {"v3": 15.48, "v4": 30.75, "v5e": 15.75, "v5p": 95.0, "v6e": 31.25}


def run(job: Job, folder: RunFolder) -> None:
    config, settings = job.config, job.config.plan
    devices, limit = _devices(settings)
    mesh, model = make_mesh(**asdict(config.mesh), over=devices), _model(config)
    window = pick_max_length(config, model)
    longest = np.array([[window] * 3 if model.spec.encoder else [1, window - 1, window - 1]])
    workload = Workload(longest, longest, config.train.batch_size)
    layout = make_layout(config, model, mesh, workload, job.shared.programs)

    say(f"Compiling the step of {model.name} for {len(devices)} devices of {settings.topology}.")
    programs = layout.largest_step()
    peak, compiled = _peak_gib(programs, layout)
    found: dict[str, Any] = {
        "fits": compiled and peak <= limit,
        "peak_gib": round(peak, 3),
        "limit_gib": limit,
        "parameters": count_parameters(model),
        "mesh": dict(mesh.shape),
        "topology": settings.topology,
        "slices": settings.slices,
        "state_gib": round(resident_gib(layout), 2),
        "row_slots": max(layout.limit, int(longest.sum()) - 1 if layout.loss.needs_pairs else 0),
        "dtype": layout.architecture.dtype,
        "remat": layout.architecture.remat,
        "attention": "splash" if "splash_mha" in programs[0].as_text() else "tiled",
    }
    found["advice"] = [] if found["fits"] else advice(config, layout, limit)
    folder.write_value("plan.json", found)
    folder.start_summary(task="plan", status=Status.FINISHED, plan=found)
    _print(found)
    say(f"Wrote plan.json in {folder.path}")


def count_parameters(model: ModelFolder) -> int:
    return sum(math.prod(p.shape) for p in Architecture(model.spec).parameters().values())


def _model(config: Config) -> ModelFolder:
    carried = config.plan.config or {}
    if carried.get("_name_or_path") == config.model.path and config.model.revision is None:
        return ModelFolder(config.model.path, Path(), None, carried)
    return find_model(config.model.path, config.model.revision)


def _devices(settings: PlanSettings) -> tuple[list[Any], float]:
    named = re.fullmatch(r"(\w+):(\d+(?:x\d+){1,2})", settings.topology or "")
    if not named or named[1] not in _LIMIT_GIB:
        raise OrpoError(
            f"plan.topology={settings.topology} is not valid. Use CHIP:SHAPE, such as v5e:4x4 or "
            f"v5p:4x4x4, with one of these chips: {', '.join(_LIMIT_GIB)}."
        )
    if find_spec("libtpu") is None:
        raise OrpoError(
            "task=plan needs the TPU compiler, which runs on Linux on x86-64. "
            f"Install it with: pip install 'jax[tpu]=={jax.__version__}'"
        )
    jax.config.update("jax_platforms", "cpu")  # A real TPU would wait for its slice's other hosts.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Or libtpu asks a cloud metadata address who we are.
    quiet = {"TPU_ACCELERATOR_TYPE": "v5litepod-1", "TPU_WORKER_HOSTNAMES": "localhost"}
    for name, value in (quiet | {"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}).items():
        os.environ.setdefault(name, value)
    options: dict[str, Any] = {"num_slices": settings.slices}
    if named[1] in ("v4", "v5p"):  # Their chips' two cores act as one device.
        options["chip_config_name"] = "megacore"
    if named[2] == "1x1":
        options["chips_per_host_bounds"] = (1, 1, 1)
    try:
        found = topologies.get_topology_desc(named[0], "tpu", **options)
    except (RuntimeError, ValueError) as error:
        raise OrpoError(
            f"plan.topology={named[0]} is no slice that the compiler knows ({first_line(error)}). "
            "v3, v5e and v6e have two sides, as in v5e:4x4; v4 and v5p have three."
        ) from error
    return list(found.devices), _LIMIT_GIB[named[1]]


def _peak_gib(programs: list[Any], layout: Layout) -> tuple[float, bool]:
    """And whether the compiler accepted them. The state stays on the device while each one runs."""
    resident, peak = resident_gib(layout), 0.0
    for program in programs:
        try:
            sizes = program.compile().memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return _refused_gib(str(error), resident), False
        new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        working = sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes + new_outputs
        peak = max(peak, max(resident, sizes.argument_size_in_bytes / GIB) + working / GIB)
    return peak, True


def _refused_gib(message: str, resident: float) -> float:
    """What the compiler says it would have needed. Its wording changes from release to release."""
    if working := re.search(r"temporaries \(([\d.]+)G\)", message):
        return resident + float(working[1])
    used = re.search(r"Used ([\d.]+)G of", message)
    return max(resident, float(used[1]) if used else 0)


def _print(found: dict[str, Any]) -> None:
    mesh = " ".join(f"{axis}={size}" for axis, size in found["mesh"].items())
    say(f"\n  parameters  {found['parameters']:,}")
    say(f"  mesh        {mesh}")
    say(f"  rows        up to {found['row_slots']:,} slots, {found['attention']} attention")
    say(f"  compute     {found['dtype']}, remat {found['remat']}")
    say(f"  state       {found['state_gib']} GiB a device: weights, gradient and optimiser")
    say(f"  peak        {found['peak_gib']} GiB a device, of {found['limit_gib']} GiB")
    say("\nIt fits." if found["fits"] else "\nIt does not fit. Try any of these:")
    for change in found["advice"]:
        say(f"  - {change}")
