# @package _global_
# VideoSAUR on MOVi, with its evaluation protocol, for movi_c and movi_e.
defaults:
  - parts/movi_protocol
  - _self_

dataset:
  image_size: 224
  mask_size: 224
  eval_batch_size: 8
  eval_transforms:
    04_protocol:
      transform:
        values: {protocol: videosaur_movi}
