# `segmentations_256`: a video's masks at the size of `video_256`, which reencoded_256 stores.
undecoded: [segmentations]
frame_fields: [segmentations_256]
kinds_from: {segmentations_256: segmentations}
transforms:
  01_resize:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [segmentations]
    transform:
      _target_: ocl_data.preprocessing.ReencodeVideo
      short_side: 256
      key: segmentations
      target_key: segmentations_256
      masks: true
