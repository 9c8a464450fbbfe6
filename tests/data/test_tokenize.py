"""From a row to tokens."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from orpo_exp.data.cutting import cut
from orpo_exp.errors import OrpoError
from tests import tiny
from tests.helpers import chat_pair, chatml, read_jsonl
from tests.tiny import END, START

RAW = "data.chat_template=none"


def pair(prompt, chosen="yes", rejected="no"):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def template_file(folder, text):
    (folder / "template.jinja").write_text(text)
    return f"data.chat_template={folder / 'template.jinja'}"


def test_any_seam_gives_the_tokens_of_the_joined_text(inspect):
    random, rows = np.random.RandomState(0), []
    for source in tiny.make_pairs(200):
        text = source["prompt"] + source["chosen"] + " é✅"
        seam = random.randint(0, len(text) - 2)
        rows.append(pair(text[:seam], text[seam:], text[seam : seam + random.randint(3)] + "X"))
    found, moved = inspect(rows, RAW), 0
    for row, (prompt, *answers) in zip(rows, found.ids, strict=True):
        alone = found.encode(row["prompt"])
        start = [START] if prompt == [START] else []
        assert prompt == start or prompt == alone[: len(prompt)]
        for side, answer in zip(("chosen", "rejected"), answers, strict=True):
            assert prompt + answer == [*start, *found.encode(row["prompt"] + row[side]), END]
        moved += len(prompt) < len(alone)
    assert moved > 20  # Tokens did span seams.


@pytest.mark.parametrize("greedy_end", [False, True])
def test_chats_give_the_tokens_that_transformers_gives(greedy_end, inspect, tmp_path):
    """With a tokenizer like Llama's, which treats a text's first word differently."""
    model, spec = tiny.write_model(tmp_path / "m", "llama"), tiny.golden("tokenizer")
    metaspace = {"type": "Metaspace", "replacement": "Ġ", "prepend_scheme": "first"}
    spec["added_tokens"][END] |= {"lstrip": greedy_end, "rstrip": greedy_end}
    (model / "tokenizer.json").write_text(json.dumps(spec | {"pre_tokenizer": metaspace}))
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [text + " " for row in tiny.make_pairs(5) for text in row.values()]
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    rows = [pair(turns[:n], " the sea", "north") for n in (1, 3, 9)]
    for row, (prompt, chosen, _) in zip(rows, inspect(rows, model=model).ids, strict=True):
        chat = [*row["prompt"], {"role": "assistant", "content": row["chosen"]}]
        assert prompt + chosen == tokenizer.apply_chat_template(chat)["input_ids"]


def test_a_shared_opening_belongs_to_the_answers(inspect):
    found = inspect([pair("Log:", " the sea calm", " the sea rough")], RAW)
    assert found.texts == [("Log:", " the sea calm<|im_end|>", " the sea rough<|im_end|>")]


def test_rendered_prompts_and_ended_answers_are_not_wrapped_again(inspect):
    prompts = ("Hi", chatml("Hi"), "<|im_start|>" + chatml("Hi"))
    endings = ("", "<|im_end|>", "<|im_end|>\n", "<|im_end|><|im_end|>")
    found = inspect([pair(p, "yes" + end, "no" + end) for p in prompts for end in endings])
    assert found.texts == [chat_pair("Hi", "yes", "no")] * 12
    assert not found.summary["data"]["notes"]


@pytest.mark.parametrize("adds_start", [False, True])
def test_the_start_token_follows_the_tokenizers_rule_once(adds_start, inspect, tmp_path):
    model = tiny.write_model(tmp_path / "m", "llama", template=None, adds_start=adds_start)
    found = inspect([pair("Log:"), pair("<|im_start|>Log:"), pair("")], model=model)
    start = "<|im_start|>"
    assert [text[0] for text in found.texts] == [start * adds_start + "Log:", start + "Log:", start]
    assert {text[1] for text in found.texts} == {"yes<|im_end|>"}


def test_messages_use_a_plain_template_where_the_model_has_none(inspect, tmp_path):
    model = tiny.write_model(tmp_path / "m", "gpt2", template=None)
    found = inspect([pair([{"role": "user", "content": "Hi"}])], model=model)
    assert found.texts == [("User: Hi\n\nAssistant:", " yes<|im_end|>", " no<|im_end|>")]


def test_the_end_token_is_the_templates_first_after_the_answer(inspect, tmp_path):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end_of_turn|>\n{% endfor %}"
    template += "{{ '[assistant]' if add_generation_prompt else eos_token }}"
    found = inspect([pair("Hi")], template_file(tmp_path, template))
    assert found.texts[0][:2] == ("[user]Hi<|end_of_turn|>\n[assistant]", "yes<|end_of_turn|>")


def test_a_template_may_refuse_a_row_and_its_today_is_fixed(inspect, tmp_path):
    template = "{{ raise_exception('No cats') if 'cat' in messages[0].content }}"
    template += "{{ strftime_now('%Y-%m-%d') }}" + tiny.CHATML
    found = inspect([pair("cat"), pair("dog")], template_file(tmp_path, template))
    assert "No cats" in found.skipped[1]
    assert found.texts[0][0] == "2025-01-01" + chatml("dog")


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ messages.__class__.__mro__ }}", "unsafe"), ("{% for %}", "expression"), ("Hi", "leaves")],
)
def test_templates_are_sandboxed_and_broken_ones_refused(template, message, inspect, tmp_path):
    with pytest.raises(OrpoError, match=f"data.chat_template.*{message}"):
        inspect([pair("Hi")], template_file(tmp_path, template))


def test_cutting_keeps_the_most_that_fits():
    random = np.random.RandomState(0)
    for _ in range(2000):
        whole = [random.randint(5, 99, random.randint(1, 40)).tolist() for _ in range(3)]
        whole[0][0] = START if random.rand() < 0.5 else whole[0][0]
        window = random.randint(2, 70)
        prompt, answers = cut(whole[0], whole[1:], window, START)
        longest = max(map(len, whole[1:]))
        assert len(prompt) == min(len(whole[0]), window - min(longest, window // 2))
        assert len(prompt) + max(map(len, answers)) == min(window, len(whole[0]) + longest)
        tail = whole[0][-len(prompt) :]
        assert prompt == ([START, *tail[1:]] if whole[0][0] == START else tail)
        for answer, original in zip(answers, whole[1:], strict=True):
            assert answer == original[: window - len(prompt)] != []


def test_cuts_are_counted_and_listed(inspect):
    long = " sea" * 40
    rows = [pair(long, " a", " red"), pair("Log", " a", long), pair("Log", long + " a", long)]
    found = inspect([*rows, pair("Log", " a", " red")], RAW, "data.max_length=16")
    assert [[len(part) for part in ids] for ids in found.ids[:2]] == [[14, 2, 2], [1, 2, 15]]
    assert END not in found.ids[1][2]
    assert "same once cut" in found.skipped[3]
    assert found.summary["rows"] == {"total": 4, "used": 3, "skipped": 1, "cut": 2}
    assert read_jsonl(found.run_dir / "cut.jsonl") == [
        {"row": 1, "tokens_cut": {"prompt": 26, "chosen": 0, "rejected": 0}},
        {"row": 2, "tokens_cut": {"prompt": 0, "chosen": 0, "rejected": 26}},
    ]


def test_max_length_follows_the_model(inspect):
    assert sum(map(len, inspect([pair(" sea" * 600, "a", "b")], RAW).ids[0][:2])) == 512
    with pytest.raises(OrpoError, match=r"data\.max_length=513.*512"):
        inspect([pair("Hi")], "data.max_length=513")


def test_each_bad_row_has_its_own_reason(inspect):
    bad = [pair("a", ""), pair("a", "no"), {"prompt": "a", "chosen": "b"}, pair("a", "b", None)]
    bad += [pair("a", "b", " \n"), pair(None), pair("\ud83d"), pair("a", {"b": "c"}), 7]
    found = inspect([pair("a"), *bad, pair("b")])
    assert found.rows == [1, 11]
    assert list(found.skipped) == list(range(2, 11))
    assert len(set(found.skipped.values())) == 9
    with pytest.raises(OrpoError, match=r"rows\.jsonl has no usable row.*empty"):
        inspect(bad[:2])


def test_long_text_is_windowed_and_each_token_scored_once(inspect):
    text = "".join(row["prompt"] for row in tiny.make_pairs(20))
    found = inspect([{"text": text}, {"text": "Log"}], "loss=sft data.max_length=16")
    windows = found.ids[:-1]
    assert [token for ids in windows for token in ids[1]] == [*found.encode(text), END]
    assert [ids[0] for ids in windows] == [[START]] + [ids[1][-1:] for ids in windows[:-1]]
    assert all(len(ids[0] + ids[1]) <= 16 and ids[2] == [] for ids in windows)
    assert found.summary["rows"] == {"total": 2, "used": 2, "skipped": 0, "cut": 0}
