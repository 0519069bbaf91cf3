# @package dataset
# SLATE, for the movi_*_image datasets.
defaults:
  - slot_attention_movi
  - _self_
