# @package _global_
# Square clips of `video`, with `segmentations` and `labelled` if the split has them, for videos.
clips:
  n_frames: 4
  stride: 1
  per_video: 1  # In a training epoch.
  short: error  # For a training video that is shorter than a clip. Or skip, or pad.
  remainder: pad  # For the frames after an evaluation video's last whole clip. Or drop.
  optional: [segmentations, labelled, source_frame]  # Read and cut if the split has them.
  whole: []  # Per-frame fields to leave uncut.
pick:  # The fields to take, if the split has several videos or masks, or declares none.
  image: null
  mask: null
pixels:
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  max_value: null  # The value of white. By default the largest integer, or 1 for floats.

dataset:
  image_size: 224
  mask_size: ${dataset.image_size}
  use_autopadding: false  # It would give a video without masks empty ones.
  train_transforms:
    00_1_rename_fields: null  # Some datasets' configs have this step, and the next for evaluation.
    02_0_pick_image: &pick_image
      _target_: ocl_data.transforms.PickField
      name: video
      kind: image
      per_frame: true
      field: ${pick.image}
      setting: pick.image
      advice: For single pictures, use recipe=basic_image or basic_ids.
    02_0_pick_mask: &pick_mask
      _target_: ocl_data.transforms.PickField
      name: segmentations
      kind: ids
      per_frame: true
      field: ${pick.mask}
      absent: skip
      setting: pick.mask
      advice: Masks of ids need recipe=basic_video, and planes need basic_video_planes.
    02_clips:
      _target_: ocl_data.transforms.SampleClips
      n_frames: ${clips.n_frames}
      fields: [video]
      optional: ${clips.optional}
      whole: ${clips.whole}
      stride: ${clips.stride}
      clips_per_video: ${clips.per_video}
      short: ${clips.short}
    03a_masks: &masks
      _target_: ocl_data.transforms.Map
      batch_transform: false
      fields: []
      transform:
        _target_: ocl_data.preprocessing.PrepareClipMasks
        size: ${dataset.mask_size}
        crop: center
    03b_preprocessing: &video
      _target_: ocl_data.transforms.SimpleTransform
      batch_transform: false
      transforms:
        video:
          _target_: ocl_data.preprocessing.PrepareImage
          size: ${dataset.image_size}
          interpolation: bilinear
          crop: center
          mean: ${pixels.mean}
          std: ${pixels.std}
          max_value: ${pixels.max_value}
          normalize: true
  eval_transforms:
    00_1_rename_fields: null
    00_2_adapt_mask_format: null
    02_0_pick_image: *pick_image
    02_0_pick_mask: *pick_mask
    02_clips:
      _target_: ocl_data.transforms.SplitClips
      n_frames: ${clips.n_frames}
      fields: [video]
      optional: ${clips.optional}
      whole: ${clips.whole}
      stride: ${clips.stride}
      remainder: ${clips.remainder}
    03a_masks: *masks
    03b_preprocessing: *video
