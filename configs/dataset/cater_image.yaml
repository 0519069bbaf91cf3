# Frames of CATER.
defaults:
  - cater
  - parts/cater_frames@_here_
  - _self_
