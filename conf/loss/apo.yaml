name: apo
nll_scope: response
