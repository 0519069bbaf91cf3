# @package _global_
# The split's one picture, under any name, as `image`.
pick:
  image: null  # The field to take, if the split has several pictures or declares none.
pixels:
  mean: 0.5
  std: 0.5
  max_value: null  # The value of white. By default the largest integer, or 1 for floats.

dataset:
  train_transforms: &steps
    03_0_pick_image:
      _target_: ocl_data.transforms.PickField
      name: image
      kind: image
      field: ${pick.image}
      setting: pick.image
      advice: For videos, use recipe=basic_video.
    03_preprocessing:
      transforms:
        image:
          mean: ${pixels.mean}
          std: ${pixels.std}
          max_value: ${pixels.max_value}
  eval_transforms: *steps
