"""A schema for polls: a question, and each answer's votes."""

import orpo_exp


def recognise(columns):
    poll, tally = columns.find("poll"), columns.find("tally")
    if poll is None or tally is None:
        return None

    def read(cells):
        votes = {answer: float(count) for answer, count in tally.require(cells).items()}
        if len(set(votes.values())) < 2:
            raise orpo_exp.SkipRow("no answer has more votes than another")
        best, worst = max(votes, key=votes.get), min(votes, key=votes.get)
        return {"prompt": poll.require(cells), "chosen": best, "rejected": worst}

    return read


orpo_exp.register_schema("votes", recognise)
