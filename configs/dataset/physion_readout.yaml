# Physion with labels: its readout subset and its test videos.
# Recipes: basic_video
defaults:
  - physion
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/physion_readout/train
val_shards: ${oc.env:DATASET_PREFIX}/physion_readout/val
fields: [video, label, scenario]
test_transforms:
  00_no_bad_stimuli:  # The 29 videos with faulty physics.
    _target_: ocl_data.transforms.Filter
    fields: [bad_stimulus]
    cache_key: v1
    predicate: {_target_: operator.not_, _partial_: true}
