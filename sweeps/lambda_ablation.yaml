# @package _global_
# The ORPO paper's ablation. With lambda at 0 the loss is SFT's alone.
# python -m orpo_exp -m sweep=lambda_ablation data.path=pairs.jsonl
hydra:
  sweeper:
    params:
      loss.beta: 0.0,0.1,0.5,1.0
