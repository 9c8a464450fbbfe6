"""Each gives every pair's loss, from the mean log-probabilities of its two answers."""

import jax


def simpo(scores, totals, *, beta, gamma=0.5):
    """The same numbers as `loss=simpo`: a starting point for a variant."""
    return -jax.nn.log_sigmoid(beta * (scores.chosen_logps - scores.rejected_logps) - gamma)


def hinge(scores, totals, *, beta, margin=1.0, squared=False):
    """A dict can hold more metrics, and sums that are divided by the step's totals."""
    gap = jax.nn.relu(margin - (scores.chosen_logps - scores.rejected_logps))
    per_pair = beta * (gap**2 if squared else gap)
    preference = (per_pair * scores.is_pair).sum() / totals.pairs
    return {"loss": preference + scores.nll_sum / totals.nll_tokens, "inside_margin": gap > 0}
