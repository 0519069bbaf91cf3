# @package dataset
# DINOSAUR's study of image reconstruction, for the coco datasets.
defaults:
  - feature_reconstruction_coco
  - _self_

mask_size: 128
train_transforms: &target
  02_duplicate_image:
    _target_: ocl_data.transforms.DuplicateFields
    batch_transform: false
    mapping: {image: target}
  03b_preprocessing:
    transforms:
      target:
        _target_: ocl_data.preprocessing.PrepareImage
        size: ${dataset.mask_size}
        interpolation: bicubic
        crop: center
        mean: 0.5
        std: 0.5
eval_transforms: *target
