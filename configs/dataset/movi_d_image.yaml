# Frames of MOVi-D.
defaults:
  - movi_d
  - parts/movi_frames@_here_
  - _self_
