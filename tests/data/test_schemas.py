"""The same pairs, in every schema, give the same tokens."""

import re
import shlex

import pytest

from orpo_exp.errors import OrpoError
from tests.helpers import chat_pair, chatml
from tests.tiny import END

PAIRS = [
    ("Name a sea.", "The Baltic.", "A boat."),
    ('Say "à bientôt".', "À\nbientôt.", "No; sorry"),
]
EXPECTED = [chat_pair(*pair) for pair in PAIRS]


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def parts(message):
    text = message["content"]
    return message | {"content": [{"type": "text", "text": half} for half in (text[:3], text[3:])]}


def row(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def implicit(side):
    return lambda p, c, r: {"chosen": side(p, c), "rejected": side(p, r)}


FORMS = {
    "strings": row,
    "aliases": lambda p, c, r: {"Question": p, "Chosen Response": c, "rejected_response": r},
    "messages": lambda p, c, r: row([user(p)], [bot(c)], [bot(r)]),
    "mixed": lambda p, c, r: row(p, [bot(c)], r),
    "implicit": implicit(lambda p, a: [user(p), bot(a)]),
    "content parts": implicit(lambda p, a: [parts(user(p)), parts(bot(a))]),
    "transcripts": implicit(lambda p, a: f"\n\nHuman: {p}\n\nAssistant: {a}"),
    "tight transcripts": implicit(lambda p, a: f"Human: {p}\nAssistant: {a}"),
    "transcript prompt": lambda p, c, r: row(f"Human: {p}", c, r),
    "waiting transcript": lambda p, c, r: row(f"\n\nHuman: {p}\n\nAssistant:", f" {c}", f" {r}"),
    "one-line transcript": lambda p, c, r: row(f"Human: {p} Assistant: ", c, r),
    "labelled answers": lambda p, c, r: row(f"Human: {p}", f"Assistant: {c}", f"\nAssistant: {r}"),
    "binarized": lambda p, c, r: row(p, [user(p), bot(c)], [user(p), bot(r)]) | {"messages": []},
    "sharegpt": lambda p, c, r: {
        "conversations": [{"from": "human", "value": p}],
        "chosen": {"from": "gpt", "value": c},
        "rejected": {"from": "gpt", "value": r},
    },
    "alpaca": lambda p, c, r: {
        "instruction": p,
        "input": "",
        "output": r,
        "chosen": c,
        "rejected": r,
    },
    "alpaca outputs": lambda p, c, r: {"instruction": p, "input": None, "output": [c, r]},
    "openai": lambda p, c, r: {
        "input": {"messages": [user(p)]},
        "preferred_output": [bot(c)],
        "non_preferred_output": [bot(r)],
    },
    "winner": lambda p, c, r: {"prompt": p, "response_a": r, "response_b": c, "winner": "Model B"},
    "winner id": lambda p, c, r: {"prompt": p, "response_0": c, "response_1": r, "choice": 0},
    "scores": lambda p, c, r: {
        "query": p,
        "answer1": r,
        "answer2": c,
        "score1": "9,5",
        "score2": 10,
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tokens(form, inspect, capsys):
    found = inspect([FORMS[form](*pair) for pair in PAIRS])
    assert found.ids == [tuple(map(found.encode, texts)) for texts in EXPECTED]
    assert "read as" in capsys.readouterr().out


def test_every_shared_turn_is_the_prompt(inspect):
    system = {"role": "system", "content": "Be brief."}
    history = [system, user("A?"), bot("B."), user("C?")]
    transcript = "Human: A?\n\nAssistant: B.\n\nHuman: C?"
    answers = {"chosen": "So yes", "rejected": "So no"}
    for form in (
        {side: [*history, bot(text)] for side, text in answers.items()},
        {"prompt": "C?"} | {side: [*history, bot(text)] for side, text in answers.items()},
        {"prompt": history} | {side: [user("C?"), bot(text)] for side, text in answers.items()},
        {"system": "Be brief.", "prompt": transcript, **answers},
        {side: f"Be brief.\n\n{transcript}\n\nAssistant: {text}" for side, text in answers.items()},
        {"system": "Be brief.", "instruction": "C?", "history": [["A?", "B."]], **answers},
    ):
        prompt = chatml(*((m["role"], m["content"]) for m in history))
        assert inspect([form]).texts == [(prompt, "So yes<|im_end|>", "So no<|im_end|>")]


def test_alpacas_input_follows_its_instruction(inspect):
    found = inspect([{"instruction": "Add.", "input": "1 2", "chosen": "3", "rejected": "4"}])
    assert found.texts == [chat_pair("Add.\n\n1 2", "3", "4")]


def test_no_speakers_label_is_left_inside_a_turn(inspect):
    found = inspect(
        [
            row("Human: A?\n\nAssistant: Human: B.\n\nHuman: C?", "yes", "no"),
            row("Human: A?", "yes", "Human: no"),
            row("Human: A?", "yes", "no\n\n Human: and then?"),
        ]
    )
    assert found.texts == [chat_pair(["A?", "B.", "C?"], "yes", "no")]
    assert list(found.skipped) == [2, 3]
    assert "speaker's label" in next(iter(found.summary["data"]["notes"]))


def test_transcripts_stay_text_without_a_template(inspect):
    found = inspect([FORMS["transcripts"]("A?", "So yes", "So no")], "data.chat_template=none")
    assert found.texts == [("\n\nHuman: A?\n\nAssistant:", " So yes<|im_end|>", " So no<|im_end|>")]


def test_the_plain_template_marks_where_a_string_prompt_ends(inspect):
    row = {"prompt": "A?", "chosen": "So yes", "rejected": "So no"}
    ((prompt, chosen, _),) = inspect([row], "data.chat_template=plain").texts
    assert prompt + chosen == "User: A?\n\nAssistant: So yes<|im_end|>"


def test_conversations_that_we_cannot_score_are_skipped(inspect):
    good, image = [user("A?"), bot("yes")], user([{"type": "image_url", "image_url": "x"}])
    found = inspect(
        [
            {"chosen": good, "rejected": [user("A?"), bot("no")]},
            {"chosen": good, "rejected": [user("B?"), bot("no")]},
            {"chosen": good, "rejected": [user("A?"), user("no")]},
            {"chosen": [image, bot("yes")], "rejected": [image, bot("no")]},
        ]
    )
    assert found.rows == [1]
    for reason, word in zip(found.skipped.values(), ("differ", "assistant", "image"), strict=True):
        assert word in reason


def test_ties_and_missing_verdicts_are_skipped_and_counted(inspect):
    sides = {"prompt": "Q", "response_a": "yes", "response_b": "no"}
    found = inspect([sides | {"winner": verdict} for verdict in ("A", "tie", "tie (bothbad)", "c")])
    assert found.texts == [chat_pair("Q", "yes", "no")]
    assert found.summary["data"]["skip_reasons"]["the two answers tie"] == 2
    found = inspect([sides | {"score_a": a, "score_b": 2} for a in (1, "2.0", "n/a", float("inf"))])
    assert found.texts == [chat_pair("Q", "no", "yes")]
    assert list(found.skipped) == [2, 3, 4]


def test_a_winner_of_0_or_1_is_not_guessed(inspect):
    rows = [{"prompt": "Q", "response_a": "A", "response_b": "B", "label": n} for n in (1, 0)]
    with pytest.raises(OrpoError, match=r"data\.winner_values"):
        inspect(rows)
    found = inspect(rows, "data.winner_values=[1,0]")
    assert found.texts == [chat_pair("Q", "A", "B"), chat_pair("Q", "B", "A")]


@pytest.mark.parametrize("names", [("text", "label"), ("What went wrong", "Desk")])
def test_labelled_text_gets_a_seeded_wrong_label(names, inspect):
    labels = ["Post", "Bills", "Login", "bills."] * 8
    rows = [dict(zip(names, (f"Case {n} is open", x), strict=True)) for n, x in enumerate(labels)]
    found = inspect(rows)
    for n, (prompt, chosen, rejected) in enumerate(found.texts):
        assert (prompt, chosen) == chat_pair(f"Case {n} is open", labels[n], "")[:2]
        assert rejected[:4].lower() != chosen[:4].lower()
    assert {text[2].removesuffix("<|im_end|>") for text in found.texts} == set(labels[:3])
    assert inspect(rows[::-1], "train.seed=5").ids == found.ids[::-1]
    assert inspect(rows, "data.label_seed=1").ids != found.ids


@pytest.mark.parametrize(
    "form",
    [
        {"prompt": "Q", "completion": "yes"},
        {"instruction": "Q", "output": "yes"},
        {"text": "Human: Q\n\nAssistant: yes"},
        {"messages": [user("Q"), bot("yes")]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "yes"}]},
    ],
)
def test_one_answer_needs_sft(form, inspect):
    assert inspect([form], "loss=sft").texts == [(chatml("Q"), "yes<|im_end|>", "")]
    with pytest.raises(OrpoError, match="loss=sft"):
        inspect([form])


def test_token_ids(inspect):
    first = inspect([row(*pair) for pair in PAIRS], "data.max_length=24")
    assert inspect(first.examples, "data.max_length=24").ids == first.ids
    expected = [([5, 6], [7, 8, END], [7, 9, END])]
    assert inspect([row([5, 6], [7, 8], [7, 9, END])]).ids == expected
    whole = {"chosen_input_ids": [5, 6, 7, 8, END], "rejected_input_ids": [5, 6, 7, 9, END]}
    assert inspect([whole | {"prompt_input_ids": [5, 6], "prompt": "text"}]).ids == expected
    assert inspect([whole | {"chosen_labels": [-100, -100, 7, 8, END]}]).ids == expected
    with pytest.raises(OrpoError, match=r"line 1: the token id 9999"):
        inspect([row([5], [9999], [7])])


@pytest.mark.parametrize(
    "names",
    [
        ("Frage", "Gute Antwort", "Schlecht"),
        ("task", "chosen", "rejected"),
        ("prompt", "chosen", "rejectd"),
    ],
)
def test_the_override_in_the_error_works(names, inspect):
    rows = [dict(zip(names, pair, strict=True)) | {"n": 1} for pair in PAIRS]
    with pytest.raises(OrpoError) as refusal:
        inspect(rows)
    assert all(repr(name) in str(refusal.value) for name in names)
    typed = re.search(r"(data\.columns\.\w+=('.*?'|\w+) ?)+", str(refusal.value))[0]
    assert inspect(rows, *shlex.split(typed)).texts == EXPECTED


def test_ambiguous_or_absent_columns_are_refused(inspect):
    rows = [{"question": "Q", "query": "R", "chosen": "yes", "rejected": "no"}]
    with pytest.raises(OrpoError, match=r"prompt=question or data\.columns\.prompt=query"):
        inspect(rows)
    assert inspect(rows, "data.columns.prompt=query").texts == [chat_pair("R", "yes", "no")]
    with pytest.raises(OrpoError, match=r"(?s)no column 'qeury'.*Did you mean query"):
        inspect(rows, "data.columns.prompt=qeury")
