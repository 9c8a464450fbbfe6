name: reward
nll_scope: response
center_weight: 0.0  # of a penalty that keeps the rewards around 0
