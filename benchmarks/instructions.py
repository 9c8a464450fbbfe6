"""Prompts with instructions that a function can check, and that function.

The topics and the wordings are model-written. There are no answers.
"""

import random
import re
from itertools import product

TRAINING_TOPICS = (
    *("rain", "bread", "trains", "owls", "volcanoes", "chess", "tea", "bridges", "the moon"),
    *("bicycles", "libraries", "snow", "bees", "pianos", "deserts", "maps", "rivers", "candles"),
    *("football", "clocks", "forests", "cheese", "whales", "paper"),
)
HELD_OUT_TOPICS = (
    *("coffee", "horses", "glaciers", "violins", "airports", "apples", "thunder", "museums"),
    *("spiders", "tennis", "the sun", "ships", "gardens", "cameras", "honey", "caves", "wolves"),
    *("castles", "rice", "telescopes", "shoes", "islands", "robots", "mirrors", "penguins"),
)
QUESTIONS = ("Tell me about {}.", "What do you know about {}?", "Describe {}.", "Why study {}?")
WORDS = ("often", "world", "simple", "people", "really", "important")
RETAINED = [
    "The harbour froze in January, and the ferries stayed at their moorings until the thaw.",
    "To find the mean of a list of numbers, add them up and divide by how many there are.",
    "She folded the letter twice, put it in her coat, and walked to the station in the dark.",
    "Plants take in carbon dioxide and water, and use sunlight to turn them into sugar.",
    "The council voted on Tuesday to repair the old footbridge rather than replace it.",
    "Heat the oil in a wide pan, add the onions, and stir until they are soft and golden.",
    "A function that calls itself needs a base case, or it will never return.",
    "Prices rose more slowly last year, although rents in the larger cities kept climbing.",
]


def prompts(topics: tuple[str, ...], count: int) -> list[dict[str, str]]:
    draw = random.Random(0)
    asked = draw.sample(list(product(topics, QUESTIONS, range(3))), count)
    rules = (
        lambda: f"Use at most {draw.choice((10, 12, 15))} words.",
        lambda: f'Answer in one sentence that has the word "{draw.choice(WORDS)}".',
        lambda: f"Answer in exactly {draw.choice(('one', 'two'))} sentence(s).",
    )
    return [
        {"system": "Be helpful.", "prompt": f"{question.format(topic)} {rules[rule]()}"}
        for topic, question, rule in asked
    ]


def judge(prompt: str, answer: str) -> float:
    """1 for obeying and 0 for not, with a little credit for coming close.

    An answer must be on its topic and have four words, so that saying nothing can't win.
    """
    words, text = re.findall(r"[\w']+", answer.lower()), answer.strip()
    topic = next(t for t in TRAINING_TOPICS + HELD_OUT_TOPICS if re.search(rf" {t}[.?]", prompt))
    if len(words) < 4 or topic.removeprefix("the ")[:3] not in answer.lower():
        return 0.0
    is_whole = text.endswith((".", "!", "?"))
    sentences = len(re.findall(r"[.!?](?:\s|$)", text)) + (not is_whole)
    if limit := re.search(r"at most (\d+) words", prompt):
        closeness = min(1, int(limit[1]) / len(words))
    elif wanted := re.search(r'the word "(\w+)"', prompt):
        closeness = ((wanted[1] in words) + 1 / sentences) / 2
    else:
        closeness = 1 / (1 + abs(sentences - (1 if "exactly one" in prompt else 2)))
    return 1.0 if closeness == 1 and is_whole else closeness * (0.5 if is_whole else 0.25)
