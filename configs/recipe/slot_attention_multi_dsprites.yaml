# @package dataset
# Slot Attention at the stored size, for multi_dsprites.
defaults:
  - basic
  - _self_
