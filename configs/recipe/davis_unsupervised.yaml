# @package _global_
# DAVIS's unsupervised task: whole videos, with masks of the stored size, for davis_unsupervised.
defaults:
  - parts/name_protocol
  - _self_

clips:
  n_frames: 4  # In training, for which the task has no rules.
  short: error  # For a training video that is shorter than a clip. Or skip, or pad.

dataset:
  image_size: 480  # The short side of the frames. Or [height, width], which squeezes them.
  eval_batch_size: 1  # The videos differ in width.
  train_transforms:
    00_1_rename_fields: null
    02_clips:
      _target_: ocl_data.transforms.SampleClips
      n_frames: ${clips.n_frames}
      fields: [video]
      short: ${clips.short}
    pixels:
      _target_: ocl_data.transforms.SimpleTransform
      batch_transform: false
      transforms:
        video:
          <<: &frames
            _target_: ocl_data.preprocessing.PrepareImage
            size: ${dataset.image_size}
            interpolation: bicubic
            mean: [0.485, 0.456, 0.406]
            std: [0.229, 0.224, 0.225]
            normalize: true
          crop: random
  eval_transforms:
    00_0_check:
      _target_: ocl_data.transforms.RequireShapes
      shapes: {video: "T,H,W,3", segmentations: "T,H,W,1"}
      without: [labelled]  # Such a split has frames without masks.
      clashing_step: ${oc.select:dataset.eval_transforms.02_sample_frames._target_,null}
      advice: >-
        This recipe is for videos with a mask of ids for each frame: use dataset=davis_unsupervised
        or davis.
    00_1_rename_fields: null
    00_2_adapt_mask_format: null
    masks:
      _target_: ocl_data.transforms.SimpleTransform
      batch_transform: false
      transforms:
        segmentations:
          _target_: ocl_data.preprocessing.PrepareMask
          kind: map
    pixels:
      _target_: ocl_data.transforms.SimpleTransform
      batch_transform: false
      transforms:
        video: *frames
    protocol:
      transform:
        values: {protocol: davis_unsupervised}
        picture: ${oc.select:dataset.eval_transforms.pixels.transforms.video,null}
        rules:
          02_clips: ${oc.select:dataset.eval_transforms.02_clips,null}
          masks: ${oc.select:dataset.eval_transforms.masks,null}
