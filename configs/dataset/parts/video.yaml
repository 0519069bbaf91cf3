# Videos of any size, with `video` as `image` and, in evaluation, `segmentations` as `mask`.
use_autopadding: true
train_transforms:
  00_1_rename_fields:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [video]
    transform:
      _target_: ocl_data.preprocessing.RenameFields
      mapping: {video: image}
eval_transforms:
  00_1_rename_fields:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [video, segmentations]
    transform:
      _target_: ocl_data.preprocessing.RenameFields
      mapping: {video: image, segmentations: mask}
