# Frames of MOVi-C.
defaults:
  - movi_c
  - parts/movi_frames@_here_
  - _self_
