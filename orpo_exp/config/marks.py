"""Facts about a key, written on its field. `keys.py` derives every list of keys from these."""

from dataclasses import dataclass
from enum import Enum, auto


class Result(Enum):
    """What a folder may store, and a later command may reuse."""

    TRAINING = auto()  # Weights, and the metrics on the way to them.
    ANSWERS = auto()
    VERDICTS = auto()
    SAMPLING = auto()  # The answers that a job draws to learn from.
    ROUNDS = auto()  # What task=iterate trains in each round.


class Mark(Enum):
    IS_TEXT = auto()  # It is taken as typed. Hydra would refuse "a (1).csv", and read 007 as 7.
    IS_PATH = auto()  # The same content may lie elsewhere, on another host or in a later command.
    BY_CONTENT = auto()  # It counts by the fingerprint of what it picks, and not by its value.
    NAMES_CODE = auto()  # The code of a user's function counts, as well as its name.
    PER_HOST = auto()  # Each host of a job may have its own value.
    PER_LAUNCH = auto()  # A resume never takes it from the folder.
    OF_DATA_PATH = auto()  # It describes the files of data.path, and no others.
    SET_BY_PRESET = auto()  # A typed preset of its group replaces an experiment file's value.
    ONLY_IN_TRAINING = auto()  # It has no effect on task=eval.
    NO_SETTING = auto()  # It doesn't set one run apart from another in a report.


class Decides:
    """The key is part of the identity of these results."""

    def __init__(self, *results: Result) -> None:
        self.results = results


class Follows:
    """Left unset, the key gets a value that suits the job, and depends on these other keys."""

    def __init__(self, *keys: str) -> None:
        self.keys = keys


@dataclass(frozen=True)
class Called:
    """What TRL, PEFT and EasyDeL call the key, with spaces between the names."""

    names: str
