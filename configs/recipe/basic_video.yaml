# @package _global_
# Square clips of `video`, with `segmentations` and `labelled` if the split has them, for videos.
clips:
  n_frames: 4
  stride: 1
  per_video: 1  # In a training epoch.
  short: error  # For a training video that is shorter than a clip. Or skip, or pad.
  remainder: pad  # For the frames after an evaluation video's last whole clip. Or drop.

dataset:
  image_size: 224
  mask_size: ${dataset.image_size}
  use_autopadding: false  # It would give a video without masks empty ones.
  train_transforms:
    02_clips:
      _target_: ocl_data.transforms.SampleClips
      n_frames: ${clips.n_frames}
      fields: [video]
      optional: &per_frame [segmentations, labelled, source_frame]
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
          mean: [0.485, 0.456, 0.406]
          std: [0.229, 0.224, 0.225]
          normalize: true
  eval_transforms:
    02_clips:
      _target_: ocl_data.transforms.SplitClips
      n_frames: ${clips.n_frames}
      fields: [video]
      optional: *per_frame
      stride: ${clips.stride}
      remainder: ${clips.remainder}
    03a_masks: *masks
    03b_preprocessing: *video
