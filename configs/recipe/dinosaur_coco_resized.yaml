# @package dataset
# dinosaur_coco, from the column that `ocl-data derive SHARDS resized resized_224` stores.
# Another image_size would resample that copy: derive a column of that size instead.
defaults:
  - dinosaur_coco
  - _self_

train_transforms: &resized
  00_use_resized:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [image_224]
    transform:
      _target_: ocl_data.preprocessing.RenameFields
      mapping: {image_224: image}
eval_transforms: *resized
