# @package _global_
# Your own model, by `encoder.model._target_` and `encoder.version`.
defaults:
  - parts/use
  - _self_

encoder:
  _target_: ocl_data.preprocessing.Encoder
  model:
    _target_: null  # Makes a module or a function from float32 B,3,H,W to features B,N,D.
  mean: null  # By default, pixels run from 0 to 1.
  std: null
