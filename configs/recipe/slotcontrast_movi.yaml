# @package _global_
# SlotContrast on MOVi, with its evaluation protocol, for movi_c and movi_e.
defaults:
  - parts/movi_protocol
  - _self_

dataset:
  image_size: 336
  mask_size: 336
  eval_batch_size: 4
  eval_transforms:
    04_protocol:
      transform:
        values: {protocol: slotcontrast_movi}
