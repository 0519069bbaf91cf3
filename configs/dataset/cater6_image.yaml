# Frames of cater6.
# Recipes: basic, basic_image, slot_attention_cater
defaults:
  - cater6
  - parts/cater_frames@_here_
  - _self_
