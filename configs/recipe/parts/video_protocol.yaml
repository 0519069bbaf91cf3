# @package _global_
# What the recipes of VideoSAUR and SlotContrast share.
defaults:
  - planes  # The papers have 11 for MOVi-C, 24 for E, and 25 for YouTube-VIS.
  - _self_

clips:
  n_frames: 4  # In training. Starts are multiples of it.

dataset:
  use_autopadding: true
  train_transforms:
    00_0_check:
      _target_: ocl_data.transforms.RequireShapes
      advice: ${dataset.eval_transforms.00_0_check.advice}
    00_1_rename_fields: null
    02_clips:
      _target_: ocl_data.transforms.SampleClips
      n_frames: ${clips.n_frames}
      step: ${clips.n_frames}
      fields: [video]
      short: skip
    03c_preprocessing: &video
      _target_: ocl_data.transforms.SimpleTransform
      batch_transform: false
      transforms:
        video:
          _target_: ocl_data.preprocessing.PrepareImage
          size: ${dataset.image_size}
          interpolation: bicubic
          mean: [0.485, 0.456, 0.406]
          std: [0.229, 0.224, 0.225]
          normalize: true
  eval_transforms:
    00_0_check:
      _target_: ocl_data.transforms.RequireShapes
      clashing_step: ${oc.select:dataset.eval_transforms.02_sample_frames._target_,null}
    00_1_rename_fields: null
    00_2_adapt_mask_format: null
    02_clips:
      _target_: ocl_data.transforms.SplitClips
      n_frames: null
      fields: [video, segmentations]
    03a_masks:
      _target_: ocl_data.transforms.Map
      batch_transform: false
      fields: [segmentations]
      transform:
        _target_: ocl_data.preprocessing.PrepareVideoTruth
        size: ${dataset.mask_size}
        planes: ${evaluation.planes}
    03c_preprocessing: *video
    04_protocol:
      _target_: ocl_data.transforms.Map
      batch_transform: false
      fields: []
      transform:
        _target_: ocl_data.config.protocols.name_protocol
        _recursive_: false
        picture: ${oc.select:dataset.eval_transforms.03c_preprocessing.transforms.video,null}
        rules:
          02_clips: ${oc.select:dataset.eval_transforms.02_clips,null}
          03a_masks: ${oc.select:dataset.eval_transforms.03a_masks,null}
