# @package dataset
# SLATE, for clevr, clevr6 and clevr5.
defaults:
  - slot_attention_clevr
  - _self_

eval_transforms:
  protocol: null
