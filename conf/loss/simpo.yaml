name: simpo
nll_scope: response
gamma: null  # the margin that it asks for; null is half of beta
