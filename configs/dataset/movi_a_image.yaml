# Frames of MOVi-A.
# Recipes: basic, dinosaur_movi, slot_attention_movi, slot_attention_movi_flow, slate_movi
defaults:
  - movi_a
  - parts/movi_frames@_here_
  - _self_
