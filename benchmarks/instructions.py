"""Instructions that a function can check, and that a short answer doesn't satisfy by being short.

The topics, the facts and the sentences to retain are model-written.
"""

import random
import re

_listed = str.split
_TOPICS = _listed("""
    rivers bread winter trains gardens music owls bridges coffee libraries volcanoes bicycles
    honey deserts chess lighthouses rain markets whales paper clocks forests soup mountains kites
    museums wool islands candles farms glaciers maps cheese stars harbours tea caves pottery bees
    castles snow violins wheat canals foxes lanterns rice tides orchards tunnels wolves mirrors
    salt meadows ships ink thunder apples towers moss drums lakes glass camels cotton waterfalls
    pianos olives fog squirrels mills coral tents lemons geese quilts dunes horses ladders
    mushrooms
""")
_WORDS = _listed("""
    bright quiet ancient gentle golden simple strong warm wild tiny calm fresh heavy proud smooth
    sweet brave cold deep famous
""")
_OPENINGS = _listed("""
    Honestly Today Sometimes Clearly Well Indeed Often Surely Perhaps Usually
""")
_ENDINGS = ["The end", "Thank you", "That is all", "Good night", "No doubt", "Trust me"]
_SUBJECTS = ["Write a sentence about {}.", "Say something about {}.", "Describe {} briefly."]
_LEAST_WORDS = 5  # Beside what the instruction dictates.
RETAINED = [
    "The harbour was quiet in the early morning, and the boats lay still on the water.",
    "Water boils at a lower temperature on a mountain, because the air presses on it less.",
    "She folded the letter twice, put it in her coat, and walked to the station.",
    "A prime number has exactly two divisors, which are one and itself.",
    "The committee will meet again on Thursday to discuss the budget for next year.",
    "Most birds that migrate travel at night, and rest and feed during the day.",
    "To make the dough, mix the flour with the yeast, and then add the warm milk slowly.",
    "The treaty ended the war, but it left the question of the border unsettled.",
]


def make_rows(count: int, held_out: bool) -> list[dict[str, str]]:
    """The four kinds in turn. Held-out prompts have topics and sums that training never has."""
    draw, rows = random.Random(held_out), dict[str, dict[str, str]]()
    topics = _TOPICS[60:] if held_out else _TOPICS[:60]
    sums = [
        (a, b) for a in range(1, 13) for b in range(1, 13) if ((a + 2 * b) % 3 == 0) == held_out
    ]
    while len(rows) < count:
        kind = ("word", "opening", "ending", "gold")[len(rows) % 4]
        subject, gold = draw.choice(_SUBJECTS).format(draw.choice(topics)), ""
        if kind == "word":
            prompt = f'{subject} Use the word "{draw.choice(_WORDS)}".'
        elif kind == "opening":
            prompt = f'{subject} Begin with the word "{draw.choice(_OPENINGS)}".'
        elif kind == "ending":
            prompt = f'{subject} End with the words "{draw.choice(_ENDINGS)}".'
        else:
            (a, b), thing = draw.choice(sums), draw.choice(["apples", "coins", "books", "eggs"])
            prompt, gold = f"I have {a} {thing} and get {b} more. How many do I have?", str(a + b)
        rows.setdefault(prompt, {"prompt": prompt, "gold": gold, "kind": kind})
    return list(rows.values())


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


def _repeats_itself(said: list[str]) -> bool:
    """Saying the dictated words over and over would otherwise count as ending with them."""
    phrases = [tuple(said[at : at + 3]) for at in range(len(said) - 2)]
    return len(set(phrases)) < len(phrases)


def _checks(prompt: str, answer: str, gold: str) -> tuple[bool, bool]:
    """Whether it obeys, and whether it at least has the words that were asked for."""
    said = _words(answer)
    if gold:
        return [word for word in said if word.isdigit()][-1:] == [gold], gold in said
    wanted = _words(prompt.split('"')[1])
    has_them = any(said[at : at + len(wanted)] == wanted for at in range(len(said)))
    is_real = len(set(said) - set(wanted)) >= _LEAST_WORDS and not _repeats_itself(said)
    if "Begin with" in prompt:
        return is_real and said[: len(wanted)] == wanted, has_them
    if "End with" in prompt:
        return is_real and said[-len(wanted) :] == wanted, has_them
    return is_real and has_them, has_them


def obeys(prompt: str, answer: str, gold: str) -> bool:
    return _checks(prompt, answer, gold)[0]


def judge(prompt: str, answer: str, gold: str) -> float:
    """1 for obeying, and a little for the right words in the wrong place."""
    is_obeyed, has_words = _checks(prompt, answer, gold)
    return 1.0 if is_obeyed else 0.3 * has_words


def graded_judge(prompt: str, answer: str, gold: str, stopped: bool) -> float:
    """For the study. It also pays for steps towards obeying, since few samples obey at first."""
    said = _words(answer)
    if not gold and _repeats_itself(said):
        return 0.0
    score = judge(prompt, answer, gold)
    if stopped and len(set(said)) > _LEAST_WORDS:
        score += 0.2
    if "End with" in prompt:
        wanted = _words(prompt.split('"')[1])
        places = [at for at in range(len(said)) if said[at : at + len(wanted)] == wanted]
        if places:
            score += 0.3 * places[-1] / len(said)  # The later in the answer, the better.
    return score
