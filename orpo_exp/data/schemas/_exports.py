"""Undoes what tracing and labelling tools do to a row when they export it."""

from collections import Counter
from typing import Any

from orpo_exp.data.rows import Cells, as_messages, as_structure

_RESPONSES = ".responses"


def plain_cells(cells: Cells) -> Cells:
    """Langfuse writes messages as JSON text, and Argilla a list of responses to each question."""
    found = {name: as_messages(value) for name, value in cells.items()}
    for name in [name for name in found if str(name).endswith(_RESPONSES)]:
        question = name.removesuffix(_RESPONSES)
        if f"{name}.status" in found or f"{name}.users" in found:
            answer = _submitted(
                as_structure(found[name]), as_structure(found.get(f"{name}.status"))
            )
            # A suggestion is a model's, and nobody has confirmed it.
            found = {key: x for key, x in found.items() if not key.startswith(f"{question}.")}
            found[question] = answer
    return found


def _submitted(responses: Any, statuses: Any) -> Any:
    """What most people who submitted one said. Drafts and discarded responses don't count."""
    responses = responses if isinstance(responses, list) else [responses]
    statuses = statuses if isinstance(statuses, list) else ["submitted"] * len(responses)
    given = [x for x, status in zip(responses, statuses, strict=False) if status == "submitted"]
    commonest = Counter(map(repr, given)).most_common(2)
    if not commonest:
        return None
    if len(commonest) > 1 and commonest[0][1] == commonest[1][1]:
        return "tie"
    return next(response for response in given if repr(response) == commonest[0][0])
