# @package _global_
# Like basic_video, with float mask planes T,K,H,W in evaluation, for movi_solid and movi_tex.
defaults:
  - basic_video
  - _self_

dataset:
  train_transforms:
    02_0_pick_mask: null
    03a_masks: null
    03a_no_masks:  # A training split may have them or not.
      _target_: ocl_data.transforms.Map
      batch_transform: false
      fields: []
      transform: {_target_: ocl_data.preprocessing.DropEntries, keys: [segmentations]}
  eval_transforms:
    02_0_pick_mask: {kind: planes, absent: error}
    03a_masks: null
    03a_planes:
      _target_: ocl_data.transforms.SimpleTransform
      batch_transform: false
      transforms:
        segmentations:
          _target_: ocl_data.preprocessing.PrepareMask
          kind: binary
          size: ${dataset.mask_size}
          crop: center
