# Frames of cater6.
defaults:
  - cater6
  - parts/cater_frames@_here_
  - _self_
