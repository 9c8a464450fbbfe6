path: Anthropic/hh-rlhf
split: train
eval_split: test
