import math

import orpo_exp


class Perplexity:
    def on_step(self, step, metrics):
        return {"perplexity": math.exp(metrics["nll_loss"])}

    on_eval = on_step


class StopWhenPerfect:
    def on_eval(self, step, metrics):
        if step and metrics["pair_accuracy"] > 0.999:
            raise orpo_exp.StopTraining("every held-out pair is right")
