"""What a finished run prints."""

from textwrap import shorten

from orpo_exp.console import say, warn
from orpo_exp.reporting.findings import of_answers
from orpo_exp.reporting.regressions import changes
from orpo_exp.reporting.runs import Run
from orpo_exp.storage.run_folder import RunFolder


def print_outcome(folder: RunFolder) -> None:
    summary, run = folder.summary, Run(folder)
    held = summary.split.evaluated.replace(" ", "-").capitalize()
    if breakage := folder.breakage(run.step or 0):
        say(f"\nWarning: {breakage}")
    if stop := summary.stopped_early:
        say(f"\nFinished early, after {stop.step} of {summary.total_steps} steps: {stop.reason}.")
    else:
        say(f"\nFinished {summary.total_steps} steps.")
    if run.start.metrics:
        before, after = run.start.metrics, run.end.metrics
        if summary.unquantised:
            say("These figures are of the export, on the starting weights as they are stored.")
        for name, title in (
            ("pair_accuracy", f"{held} accuracy on {len(run.after) or summary.split.eval} pairs"),
            ("classification_accuracy", f"Classification accuracy on {summary.split.eval} texts"),
        ):
            if name in after:
                say(f"{title}: {before[name]:.1%} before, {after[name]:.1%} after")
        for name in (name for name in after if name.endswith("/pair_accuracy")):
            part = name.partition("/")[2].removesuffix("/pair_accuracy")  # A source or a category.
            say(f"  {part}: {before[name]:.1%} before, {after[name]:.1%} after")
        if "loss" in after:
            say(f"{held} loss: {before['loss']:.4f} before, {after['loss']:.4f} after")
        if "win_rate" in after:
            rates = (after[f"win_rate{end}"] for end in ("", "_low", "_high"))
            say("Win rate against the start: {:.1%} ({:.1%} to {:.1%})".format(*rates))
        for name, title in (("answers/reward", "Judge's reward"), ("retain_nll", "Retained NLL")):
            if before.get(name) is not None and after.get(name) is not None:
                say(f"{title}: {before[name]:.3f} before, {after[name]:.3f} after")
        for change in changes([run]):
            if change.name.startswith("tasks/") or change.is_regression:
                say(str(change))
        for title, text in of_answers(before, after):
            warn(f"{title.lower()}. {text}")
    if summary.test:
        before, after = summary.test["before"], summary.test["after"]
        name = next(
            x for x in ("pair_accuracy", "loss", "answers/reward", "answers/stopped") if x in after
        )
        spec = ".1%" if name == "pair_accuracy" else ".4f"
        figures = f"{before[name]:{spec}} before, {after[name]:{spec}} after"
        say(f"Test {name.removeprefix('pair_')} on {summary.split.test} examples: {figures}")
    _print_samples(run)
    rows = summary.rows
    say(f"\nRows:     {rows.used:,} used, {rows.skipped:,} skipped, {rows.cut:,} cut")
    say(f"Run:      {folder.path}")
    say(f"Report:   {folder.path / 'report.html'}")
    if summary.export:
        say(f"Model:    {folder.export} (step {summary.export.step})")


def _print_samples(run: Run) -> None:
    for before, after in zip(run.start.answers[:3], run.end.answers, strict=False):
        say(f"\n  {' '.join(before['prompt'].split())[-200:]}")
        for when, line in (("before:", before), ("after: ", after)):
            say(f"    {when} {shorten(line['answer'] + ('' if line['ended'] else ' [...]'), 300)}")
