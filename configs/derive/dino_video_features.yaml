# `dino_video` and each frame's DINOv2 `dino_features` both ways round, for a split of videos.
batch_size: 1  # Videos differ in length. The model is given their frames in small groups.
frame_fields: [dino_video, dino_features]
aligned_with: video
kinds:
  dino_video: image
  dino_features: features:of=dino_video
transforms:
  01_crop:
    _target_: ocl_data.transforms.SimpleTransform
    batch_transform: false
    transforms:
      video:
        _target_: ocl_data.preprocessing.PrepareImage
        size: 224
        interpolation: bicubic
        crop: center
        normalize: false
  02_name:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [video]
    transform:
      _target_: ocl_data.preprocessing.RenameFields
      mapping: {video: dino_video.npy}
  03_features:
    _target_: ocl_data.transforms.Map
    batch_transform: true
    fields: []
    transform:
      _target_: ocl_data.preprocessing.DinoFeatures
      key: dino_video.npy
      target_key: dino_features.npy
      model: facebook/dinov2-small
