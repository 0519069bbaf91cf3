# @package _global_
# Windows of episodes, with cameras resized and normalised, and all other fields as they are stored.
windows:
  # Steps from the current frame, as in {front: [-2, 0], action: {start: 0, stop: 8}}.
  offsets: null
  edges: pad  # Repeat an episode's first or last step. Or drop, to keep only whole windows.
  step: 1  # From one window to the next.
  eval_step: ${windows.step}
  others: null  # The fields to read without offsets. By default all per-step fields and texts.
  whole: []  # Per-step fields to leave uncut.
pixels:
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  max_value: null  # The value of white. By default the largest integer, or 1 for floats.
  crop: null  # The whole picture is scaled to `image_size`. Or center, to keep its proportions.
  train_crop: ${pixels.crop}  # Or random, or random_resized.
  scale: [0.8, 1.0]  # For random_resized, the range of the area to keep.
normalize:
  statistics: null  # The file that `ocl-data stats --json` wrote for the training split.
  fields: []
  by: std  # Or range, or quantiles.

dataset:
  image_size: 224
  train_transforms:
    02_windows: &windows
      _target_: ocl_data.transforms.Windows
      offsets: ${windows.offsets}
      edges: ${windows.edges}
      step: ${windows.step}
      others: ${windows.others}
      whole: ${windows.whole}
    03_cameras: &cameras
      _target_: ocl_data.transforms.PrepareCameras
      size: ${dataset.image_size}
      interpolation: bilinear
      crop: ${pixels.train_crop}
      scale: ${pixels.scale}
      mean: ${pixels.mean}
      std: ${pixels.std}
      max_value: ${pixels.max_value}
    04_vectors: &vectors
      _target_: ocl_data.transforms.NormalizeVectors
      statistics: ${normalize.statistics}
      fields: ${normalize.fields}
      by: ${normalize.by}
  eval_transforms:
    02_windows:
      <<: *windows
      step: ${windows.eval_step}
    03_cameras:
      <<: *cameras
      crop: ${pixels.crop}
    04_vectors: *vectors
