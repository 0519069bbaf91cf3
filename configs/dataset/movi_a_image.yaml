# Frames of MOVi-A.
defaults:
  - movi_a
  - parts/movi_frames@_here_
  - _self_
