name: simpo
nll_scope: response
gamma: 0.5  # the margin that it asks for
