# @package _global_
# SlotContrast on YouTube-VIS, with its evaluation protocol of whole videos, for ytvis2021.
defaults:
  - parts/ytvis_protocol
  - _self_

evaluation:
  parts:
    paper:  # Its loader reckons with 7 videos in each of 30 shards, and stops there.
      _target_: ocl_data.transforms.Take
      count: 210

dataset:
  image_size: 518
  mask_size: 518
  eval_batch_size: 1  # A frame takes 3.2 MB.
  eval_transforms:
    04_protocol:
      transform:
        values: {protocol: slotcontrast_ytvis}
