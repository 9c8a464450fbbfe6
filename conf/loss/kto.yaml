name: kto
nll_scope: response
desirable_weight: 1.0    # of each good answer's loss
undesirable_weight: 1.0  # of each bad one's
