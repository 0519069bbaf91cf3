# @package dataset
# Slot Attention at the stored size, for tetrominoes.
defaults:
  - basic
  - _self_
