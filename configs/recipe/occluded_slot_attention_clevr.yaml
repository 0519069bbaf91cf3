# @package dataset
# Occluded Slot Attention, for clevr6 and clevr5.
defaults:
  - parts/unit@train_transforms.preprocessing
  - parts/unit@eval_transforms.preprocessing
  - _self_

image_size: 128
mask_size: ${dataset.image_size}
train_transforms:
  preprocessing:
    transforms:
      image: {crop_first: 192}
eval_transforms:
  preprocessing:
    transforms:
      image: {crop_first: 192}
      mask:
        _target_: ocl_data.preprocessing.PrepareMask
        kind: binary
        size: ${dataset.mask_size}
        crop_first: 192
