# @package dataset
# Slot Attention with the authors' crop, for the clevrtex datasets.
defaults:
  - parts/half@train_transforms.03_preprocessing
  - parts/half@eval_transforms.03_preprocessing
  - _self_

image_size: 128
mask_size: ${dataset.image_size}
train_transforms:
  03_preprocessing:
    transforms:
      image: {crop_first: 192}
eval_transforms:
  03_preprocessing:
    transforms:
      image: {crop_first: 192}
      mask:
        _target_: ocl_data.preprocessing.PrepareMask
        kind: ids
        size: ${dataset.mask_size}
        crop_first: 192
        max_instances: 10
