# @package dataset
# Slot Attention at the stored size, for objects_room.
defaults:
  - basic
  - _self_
