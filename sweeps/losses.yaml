# @package _global_
# Is ORPO best for my data? Each loss gets four settings, around its own default rate and beta.
# python -m orpo_exp -m sweep=losses data.path=pairs.jsonl
hydra:
  sweeper:
    params:
      loss: orpo,dpo,ipo,simpo,cpo
      loss.beta_factor: 1,5
      optim.lr_factor: 1,3
