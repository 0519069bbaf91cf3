# @package dataset
# dinosaur_coco with `features`, from `ocl-data derive SHARDS dino dino_features`.
defaults:
  - parts/imagenet@train_transforms.03b_preprocessing
  - parts/imagenet@eval_transforms.03b_preprocessing
  - parts/coco_masks
  - _self_

image_size: null  # The image is stored as the features saw it.
mask_size: 224
train_transforms:
  00_use_stored: &rename
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [dino_image, dino_features]
    transform:
      _target_: ocl_data.preprocessing.RenameFields
      mapping: {dino_image: image, dino_features: features}
  01_flip: &flip
    _target_: ocl_data.transforms.PickOrientation
    fields: [features]
    mirror: [image]
eval_transforms:
  00_use_stored: *rename
  01_flip: *flip
  03a_preprocessing:
    fields: [instance_mask, instance_category, instance_class]
