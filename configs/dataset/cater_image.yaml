# Frames of CATER.
# Recipes: basic, basic_image, slot_attention_cater
defaults:
  - cater
  - parts/cater_frames@_here_
  - _self_
