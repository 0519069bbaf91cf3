# CLEVRER. The published validation videos are divided into test and validation.
# Recipes: basic_clevrer, savi_clevrer, savi_clevrer_high_res
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/clevrer/train
val_shards: ${oc.env:DATASET_PREFIX}/clevrer/validation
test_shards: ${oc.env:DATASET_PREFIX}/clevrer/validation
fields: [video.mp4]
kinds:
  video: image
val_transforms:
  00_subset:
    _target_: ocl_data.transforms.Filter
    fields: [__key__]
    predicate: {_target_: ocl_data.preprocessing.KeyInRange, start: 3837}
test_transforms:
  00_subset:
    _target_: ocl_data.transforms.Filter
    fields: [__key__]
    predicate: {_target_: ocl_data.preprocessing.KeyInRange, stop: 3837}
