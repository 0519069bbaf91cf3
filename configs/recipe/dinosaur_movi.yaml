# @package dataset
# DINOSAUR, for the movi_*_image datasets.
defaults:
  - parts/imagenet@train_transforms.03_preprocessing
  - parts/imagenet@eval_transforms.03_preprocessing
  - parts/multi_mask
  - _self_

image_size: 224
mask_size: 128
