# @package dataset
# Image and one-hot mask at their stored size, for datasets whose masks are planes.
defaults:
  - parts/half@train_transforms.03_preprocessing
  - parts/half@eval_transforms.03_preprocessing
  - parts/multi_mask
  - parts/pick_image
  - parts/pick_mask
  - _self_

image_size: null
mask_size: ${dataset.image_size}
eval_transforms:
  03_0_pick_mask: {kind: planes}
