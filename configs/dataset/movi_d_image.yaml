# Frames of MOVi-D.
# Recipes: basic, dinosaur_movi, slot_attention_movi, slot_attention_movi_flow, slate_movi
defaults:
  - movi_d
  - parts/movi_frames@_here_
  - _self_
