# @package dataset
# DINOSAUR with a random crop, for the coco datasets.
defaults:
  - dinosaur_coco
  - _self_

train_transforms:
  03b_preprocessing:
    transforms:
      image: {crop: random}
eval_transforms:
  protocol: null
