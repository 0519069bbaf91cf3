# @package dataset
# Slot Attention, for the movi_*_image datasets.
defaults:
  - parts/half@train_transforms.03_preprocessing
  - parts/half@eval_transforms.03_preprocessing
  - parts/multi_mask
  - _self_

image_size: 128
mask_size: 128
