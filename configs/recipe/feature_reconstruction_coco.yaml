# @package dataset
# DINOSAUR's study of feature reconstruction, for the coco datasets.
defaults:
  - dinosaur_coco
  - _self_

train_transforms:
  03b_preprocessing:
    transforms:
      image: {flip: false}
eval_transforms:
  protocol: null
