# @package dataset
# Slot Attention, for the coco datasets.
defaults:
  - parts/half@train_transforms.03b_preprocessing
  - parts/half@eval_transforms.03b_preprocessing
  - parts/coco_masks
  - _self_

image_size: 128
train_transforms:
  03b_preprocessing:
    transforms:
      image: {crop: random, flip: true}
eval_transforms:
  03b_preprocessing:
    transforms:
      image: {crop: center}
