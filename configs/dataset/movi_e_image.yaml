# Frames of MOVi-E.
defaults:
  - movi_e
  - parts/movi_frames@_here_
  - _self_
