# As videos, but `video` is the copy that `ocl-data derive SHARDS small reencoded_256` stored.
# Recipes: basic_video
defaults:
  - videos
  - _self_

train_transforms: &steps
  00_use_the_copy:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [video_256]
    transform:
      _target_: ocl_data.preprocessing.RenameFields
      mapping: {video_256: video}
eval_transforms: *steps
