# @package _global_
# In evaluation, the split's one mask, under any name, as `mask`.
pick:
  mask: null  # The field to take, if the split has several masks or declares none.

dataset:
  eval_transforms:
    03_0_pick_mask:
      _target_: ocl_data.transforms.PickField
      name: mask
      kind: ids
      field: ${pick.mask}
      absent: skip_if_declared
      setting: pick.mask
      advice: >-
        Masks of ids need recipe=basic_ids, planes need basic or basic_coco, and a video's masks
        need basic_video.
    03_preprocessing:
      optional: [mask]
