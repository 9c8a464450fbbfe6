"""The Arcee family: Llama, with a feed-forward layer that squares a ReLU and has no gate."""

from dataclasses import replace

import jax
from flax import nnx

import orpo_exp

LLAMA = orpo_exp.get_family("llama")


class SquaredRelu(nnx.Module):
    def __init__(self, spec, layers):
        embed, mlp = ("embed", spec.width), ("mlp", spec.mlp_width)
        self.up = orpo_exp.Linear(layers, embed, mlp, spec.mlp_bias)
        self.down = orpo_exp.Linear(layers, mlp, embed, spec.mlp_bias)

    def __call__(self, x):
        return self.down(jax.nn.relu(self.up(x)) ** 2)


def translate(config):
    if config.get("hidden_act", "relu2") != "relu2":
        raise orpo_exp.OrpoError(f"hidden_act={config['hidden_act']} is not supported")
    spec = LLAMA.translate({"rms_norm_eps": 1e-5, **config, "hidden_act": "relu"})
    return replace(spec, feed_forward=SquaredRelu)


# Its tensors have Llama's names.
orpo_exp.register_family(
    "arcee", replace(LLAMA, architecture="ArceeForCausalLM", translate=translate)
)
