# @package dataset
# A square image and nothing else, for any dataset of images.
defaults:
  - parts/half@train_transforms.03_preprocessing
  - parts/half@eval_transforms.03_preprocessing
  - parts/pick_image
  - _self_

image_size: 128
train_transforms:
  03_preprocessing:
    transforms:
      image: {crop: center}
eval_transforms:
  03_preprocessing:
    transforms:
      image: {crop: center}
