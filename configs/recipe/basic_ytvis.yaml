# @package dataset
# Like basic_davis, with one mask plane per track, for YouTube-VIS and its like.
defaults:
  - basic_davis
  - _self_

eval_transforms:
  03_preprocessing:
    transforms:
      mask: {kind: binary}
