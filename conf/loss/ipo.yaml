name: ipo
nll_scope: response
