name: cpo
nll_scope: response
