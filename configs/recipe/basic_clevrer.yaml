# @package dataset
# Like savi_clevrer, with the clip called `image`, for clevrer.
defaults:
  - savi_clevrer
  - _self_

train_transforms: &rename
  04_rename:
    _target_: ocl_data.transforms.Map
    batch_transform: true
    fields: []
    transform: {_target_: ocl_data.preprocessing.RenameFields, mapping: {video: image}}
eval_transforms: *rename
