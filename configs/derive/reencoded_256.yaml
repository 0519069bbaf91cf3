# `video_256`: H.264 with a short side of 256, for fast clips. `video_256_psnr` is its quality.
undecoded: [video]
frame_fields: [video_256]
kinds: {video_256: image}
transforms:
  01_reencode:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [video]
    transform:
      _target_: ocl_data.preprocessing.ReencodeVideo
      short_side: 256
      key: video
      target_key: video_256
