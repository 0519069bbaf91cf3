# @package dataset
# SAVi on clips of six frames, for clevrer.
image_size: 64
train_transforms:
  02_decode_video:
    _target_: ocl_data.transforms.DecodeRandomStridedWindow
    n_consecutive_frames: 6
    stride: 2
    fields: [video.mp4]
    video_reader_kwargs: &scaled
      height: ${dataset.image_size}
      width: ${dataset.image_size}
  03_preprocessing: &to_float
    _target_: ocl_data.transforms.SimpleTransform
    batch_transform: true
    transforms:
      video:
        _target_: ocl_data.preprocessing.NormalizeImage
eval_transforms:
  02_decode_video:
    _target_: ocl_data.transforms.VideoDecoder
    stride: 2
    fields: [video.mp4]
    video_reader_kwargs: *scaled
  03_preprocessing: *to_float
