# @package dataset
# Slot Attention, for cater_image and cater6_image.
defaults:
  - slot_attention_movi
  - _self_
