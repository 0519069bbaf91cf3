# @package _global_
# YouTube-VIS in VideoSAUR and SlotContrast: a random square in training, else the central one.
defaults:
  - video_protocol
  - _self_

clips:
  short_side: null  # Frames and masks are first resized to it, by nearest-exact.
evaluation:
  part: all  # Or paper, for only the part of the split that the paper's code scores.
  parts: {all: null}

dataset:
  train_transforms:
    00_0_check:
      shapes: {video: "T,H,W,3"}
    03b_resize: &resize
      _target_: ocl_data.transforms.SimpleTransform
      batch_transform: false
      transforms:
        video:
          _target_: ocl_data.preprocessing.ResizeFramesNearest
          short_side: ${clips.short_side}
    03c_preprocessing:
      transforms:
        video: {crop: random}
  eval_transforms:
    00_0_check:
      shapes: {video: "T,H,W,3", segmentations: "T,K,H,W,1", instance_iscrowd: K}
      advice: >-
        This recipe is for YouTube-VIS's videos with their tracks: use dataset=ytvis2021 or
        ytvis2019.
    02_part: ${evaluation.parts.${evaluation.part}}
    03a_masks:
      fields: [segmentations, instance_iscrowd]
      transform:
        kind: tracks
        short_side: ${clips.short_side}
    03b_resize: *resize
    03c_preprocessing:
      transforms:
        video: {crop_first: square}
