# @package dataset
# Slot Attention at the stored size, for shapes.
defaults:
  - basic
  - _self_
