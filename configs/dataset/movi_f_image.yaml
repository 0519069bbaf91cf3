# Frames of MOVi-F.
defaults:
  - movi_f
  - parts/movi_frames@_here_
  - _self_
