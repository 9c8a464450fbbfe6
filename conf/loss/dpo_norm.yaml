name: dpo_norm
nll_scope: response
