"""Turns a checkpoint into `export/`, at the end of training or as `task=export`."""

from typing import Any

from orpo_exp.batch import Params
from orpo_exp.checkpoint import Checkpoints
from orpo_exp.config import ExportSettings
from orpo_exp.console import notice, say
from orpo_exp.errors import OrpoError
from orpo_exp.hf.export import export_model
from orpo_exp.hf.folder import ModelFolder
from orpo_exp.hf.weights import abstract_params
from orpo_exp.mesh import make_mesh
from orpo_exp.models.decoder import Architecture
from orpo_exp.run.folder import RunFolder
from orpo_exp.run.inputs import Job


def export_task(job: Job, folder: RunFolder) -> None:
    if not folder.holds_training:
        raise OrpoError(f"{folder.path} holds no training run. Set run_dir to the run to export.")
    with Checkpoints(folder.checkpoints) as checkpoints:
        step = export_run(folder, checkpoints, job.config.export)
    say(f"Exported step {step} to {folder.export}")


def export_run(
    folder: RunFolder,
    checkpoints: Checkpoints,
    settings: ExportSettings,
    last_params: Params | None = None,
) -> int:
    """`last_params` are those of the last checkpoint, if they are in memory anyway."""
    steps, evaluations = checkpoints.steps(), folder.evaluations()
    step = _pick_step(settings.step, steps, evaluations)
    params = last_params if step == steps[-1] else None
    if params is None:
        spec = ModelFolder(str(folder.base), folder.base, None).spec
        params = checkpoints.restore_params(step, abstract_params(Architecture(spec), make_mesh()))
    card = _model_card(folder, step, evaluations)
    export_model(params, folder.base, folder.export, settings.dtype, card)
    folder.update_summary(export={"step": step, "dtype": settings.dtype})
    return step


def best_step(steps: list[int], evaluations: dict[int, dict[str, Any]]) -> int | None:
    """Of those steps that were evaluated: the highest held-out accuracy, then the lowest loss."""

    def merit(step: int) -> tuple[float, float]:
        return evaluations[step].get("pair_accuracy", 0), -evaluations[step]["loss"]

    scored = [step for step in steps if evaluations.get(step, {}).get("loss") is not None]
    return max(scored, key=merit, default=None)


def _pick_step(wanted: str | int, steps: list[int], evaluations: dict[int, dict[str, Any]]) -> int:
    if not steps:
        raise OrpoError("This run has no checkpoint yet. Resume it, and export afterwards.")
    if wanted == "last":
        return steps[-1]
    step = best_step(steps, evaluations) if wanted == "best" else wanted
    if not isinstance(step, int) or step not in steps:
        cause = "no checkpoint was evaluated" if step is None else "that step has no checkpoint"
        listed = ", ".join(map(str, steps))
        raise OrpoError(f"export.step={wanted}: {cause}. Use last, or one of: {listed}.")
    overall = best_step([step for step in evaluations if step > 0], evaluations)
    if wanted == "best" and overall != step:
        notice(
            f"step {overall} scored better than step {step}, but has no checkpoint. "
            "Train with export.step=best to keep every new best."
        )
    return step


def _model_card(folder: RunFolder, step: int, evaluations: dict[int, dict[str, Any]]) -> str:
    config, model = folder.read_config(), folder.summary["model"]
    loss, optim = config["loss"], config["optim"]
    base = f"base_model: {model['path']}\n" if model["commit"] else ""
    settings = {
        "Starting weights": f"`{model['path']}` ({model['commit'] or model['fingerprint']})",
        "Data": f"`{config['data']['path']}`, {folder.summary['split']['train']} examples",
        "Loss": f"{loss['name']}, beta {loss['beta']}, NLL over the {loss['nll_scope']}",
        "Steps": f"{step}, of {config['train']['batch_size']} examples each",
        "Learning rate": f"{optim['lr']}, {optim['schedule']}",
    }
    for name, title in (("pair_accuracy", "Held-out accuracy"), ("loss", "Held-out loss")):
        before, after = (evaluations.get(at, {}).get(name) for at in (0, step))
        if before is not None and after is not None:
            settings[title] = f"{before:.3f} before, {after:.3f} after"
    table = "\n".join(f"| {name} | {value} |" for name, value in settings.items())
    return (
        f"---\nlibrary_name: transformers\npipeline_tag: text-generation\n{base}"
        f"tags:\n- {loss['name']}\n- orpo-exp\n---\n\n"
        "# A model tuned with orpo-exp\n\n"
        f"| | |\n|---|---|\n{table}\n\n"
        "Load this folder with transformers' `AutoModelForCausalLM` and `AutoTokenizer`. "
        "The licences of the starting weights and of the data apply.\n"
    )
