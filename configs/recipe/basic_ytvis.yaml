# @package dataset
# Like basic_davis, with one mask plane per track, for ytvis2019 and ytvis2021.
defaults:
  - basic_davis
  - _self_

eval_transforms:
  03_preprocessing:
    transforms:
      mask: {kind: binary}
