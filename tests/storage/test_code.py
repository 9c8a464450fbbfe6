"""A user's function counts by its code, and by the code of theirs that it uses."""

import sys
from importlib import import_module, invalidate_caches

import pytest

from orpo_exp.storage.code import code_fingerprint

FILES = {
    "own_main": """
import own_tools
from own_tools import SCALE, double
WORDS = ["a"]
WORDS.append("b")
def judge(prompt, answer):
    "Counts."
    return SCALE * double(own_tools.count(answer, WORDS))  # A comment.
def unrelated():
    return 7
""",
    "own_tools": """
SCALE = 3
def double(x):
    return 2 * x
def count(text, words):
    return sum(map(text.count, words))
""",
}


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("SCALE * double", "SCALE + double", True),
        ('"b"', '"c"', True),
        ("SCALE = 3", "SCALE = 4", True),
        ("2 * x", "5 * x", True),
        ("sum(", "max(", True),
        ("A comment", "Another", False),
        ("Counts.", "Adds up.", False),
        ("return 7", "return 8", False),
    ],
)
def test_only_what_can_change_its_result_counts(old, new, counts, tmp_path, monkeypatch):
    def fingerprint(folder, old, new):
        folder.mkdir()
        for name, text in FILES.items():
            (folder / f"{name}.py").write_text(text.replace(old, new))
            monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.syspath_prepend(folder)
        invalidate_caches()
        import_module("own_main")
        return code_fingerprint("own_main.judge")

    before, after = fingerprint(tmp_path / "a", "", ""), fingerprint(tmp_path / "b", old, new)
    assert (before != after) == counts
