# @package _global_
# The general defaults of config.yaml, even on the demo data.
