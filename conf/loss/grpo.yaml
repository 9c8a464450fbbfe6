name: grpo
nll_scope: response
scale_rewards: true  # divide each group's advantages by its standard deviation
