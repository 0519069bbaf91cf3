# Frames of MOVi-B.
defaults:
  - movi_b
  - parts/movi_frames@_here_
  - _self_
