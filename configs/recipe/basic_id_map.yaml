# @package dataset
# Like basic_ids, with the mask as one map of its ids, for ids that are too large for planes.
defaults:
  - basic_ids
  - _self_

eval_transforms:
  03_preprocessing:
    transforms:
      mask: {kind: map}
