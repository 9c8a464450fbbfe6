name: dpo
nll_scope: response
