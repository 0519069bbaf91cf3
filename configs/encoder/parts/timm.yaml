# @package _global_
# A block's output before the final LayerNorm, without CLS.
defaults:
  - use
  - _self_

encoder:
  _target_: ocl_data.preprocessing.TimmEncoder
  checkpoint: ???
  block: null  # Counted from 1. By default the last.
  attention_keys: false  # true adds that block's keys, which VideoSAUR's loss takes.
