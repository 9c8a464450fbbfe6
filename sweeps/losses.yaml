# @package _global_
# Is ORPO best for my data? Beta means something else in each loss, so each tries two.
# python -m orpo_exp -m sweep=losses data.path=pairs.jsonl
hydra:
  sweeper:
    params:
      loss: orpo,dpo,ipo,simpo,cpo
      loss.beta: 0.1,1.0
