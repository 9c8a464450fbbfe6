"""An export's model card, and the chain of runs that it records."""

from typing import Any

from orpo_exp.hf.folder import LINEAGE_FILE, ModelFolder
from orpo_exp.kernels.quantized import STORED_AS
from orpo_exp.storage.paths import read_json
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import StartingModel, TemplateTokens

CARD_FILE = "README.md"


def earlier_stages(model: ModelFolder) -> list[dict[str, Any]]:
    """The runs behind a model that is itself an export, or an adapter of one."""
    path = model.export_path or (model.base and model.base.export_path)
    return read_json(path / LINEAGE_FILE)["stages"] if path else []


def lineage(folder: RunFolder, step: int) -> list[dict[str, Any]]:
    """Every run from the first weights to this checkpoint, oldest first."""
    config, summary, evaluations = folder.read_config(), folder.summary, folder.evaluations()
    stage = describe_stage(
        config, summary.model, summary.template_tokens, summary.split.train, step
    )
    stage |= {"before": evaluations.get(0, {}), "after": evaluations.get(step, {})}
    stage["evaluated"] = summary.split.evaluated
    if summary.unquantised and summary.unquantised["step"] == step:
        stage |= {when: summary.unquantised[when] for when in ("before", "after")}
    elif config["model"]["lora"].get("frozen_dtype") in STORED_AS:
        stage["evaluated"] += " (quantised model)"
    if breakage := folder.breakage(step):
        stage["warning"] = breakage
    return [*summary.earlier_stages, stage]


def describe_stage(
    config: dict[str, Any],
    start: StartingModel,
    tokens: TemplateTokens | None,
    examples: int,
    steps: int,
) -> dict[str, Any]:
    """One run of a lineage, with no evaluations."""
    return {
        "start": start.as_dict(),
        "data": config["data"]["path"],
        "template_args": config["data"].get("template_args", {}),
        "examples": examples,
        "steps": steps,
        "batch_size": config["train"]["batch_size"],
        "lora_rank": config["model"]["lora"]["rank"],
        "loss": config["loss"],
        "optim": config["optim"],
        "before": {},
        "after": {},
        "template_tokens": tokens and tokens.as_dict(),
    }


def model_card(stages: list[dict[str, Any]], model: ModelFolder) -> str:
    from huggingface_hub import ModelCardData

    origin, losses = stages[0]["start"], [stage["loss"]["name"] for stage in stages]
    base, is_encoder_decoder = origin.get("base") or origin, model.spec.encoder is not None
    task = "text-classification" if model.has_score_head else "text-generation"
    header = ModelCardData(
        library_name="transformers",
        pipeline_tag=None if is_encoder_decoder else task,
        base_model=base["path"] if base["commit"] else None,
        tags=[*losses, "orpo-exp"],
    )
    loader = "AutoModelForSeq2SeqLM" if is_encoder_decoder else "AutoModelForCausalLM"
    if model.family.is_wrapper:
        loader = "AutoModelForImageTextToText"
    if model.has_score_head:
        loader = "AutoModelForSequenceClassification"
    parts = [
        f"---\n{header.to_yaml()}\n---",
        *([f"**Warning.** {stages[-1]['warning']}"] if "warning" in stages[-1] else []),
        "# A model tuned with orpo-exp",
        " → ".join([f"`{origin['path']}`", *losses]),
        f"Load this folder with transformers' `{loader}` and `AutoTokenizer`. "
        "The licences of the starting weights and of the data apply.",
        *(_describe(number, stage) for number, stage in enumerate(stages, 1)),
    ]
    return "\n\n".join(parts) + "\n"


def _describe(number: int, stage: dict[str, Any]) -> str:
    start, loss, optim = stage["start"], stage["loss"], stage["optim"]
    rank = stage["lora_rank"]
    settings = {
        "Starting weights": f"`{start['path']}` ({start['commit'] or start['fingerprint']})",
        "Data": f"`{stage['data']}`, {stage['examples']} examples",
        "Trained": f"LoRA of rank {rank}" if rank else "Every weight",
        "Loss": ", ".join(f"{key} {value}" for key, value in loss.items() if key != "name"),
        "Steps": f"{stage['steps']}, of {stage['batch_size']} examples each",
        "Optimiser": optim.get("name", "adamw"),
        "Learning rate": f"{optim['lr']}, {optim['schedule']}",
    }
    held = stage.get("evaluated", "held out").replace(" ", "-", 1).capitalize()
    for name, title in (
        ("pair_accuracy", f"{held} accuracy"),
        ("classification_accuracy", f"{held} classification accuracy"),
        ("win_rate", f"{held} win rate against the start"),
        ("loss", f"{held} loss"),
    ):
        before, after = stage["before"].get(name), stage["after"].get(name)
        if before is not None and after is not None:
            settings[title] = f"{before:.3f} before, {after:.3f} after"
    if stage.get("template_args"):
        settings["Template arguments"] = f"`{stage['template_args']}`"
    cells = {name: " ".join(value.split()).replace("|", "\\|") for name, value in settings.items()}
    table = "\n".join(f"| {name} | {value} |" for name, value in cells.items())
    return f"## Stage {number}: {loss['name']}\n\n| | |\n|---|---|\n{table}"
