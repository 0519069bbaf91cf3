# @package _global_
# VideoSAUR on YouTube-VIS, with its evaluation protocol of six-frame clips, for ytvis2021.
defaults:
  - parts/ytvis_protocol
  - _self_

clips:
  short_side: 320
evaluation:
  parts:
    paper:  # Its 8 workers share shards of 10 videos, and stop after 14 batches of 16 clips.
      _target_: ocl_data.transforms.TakePerWorker
      counts: [32, 32, 32, 32, 32, 32, 16, 16]
      shard_size: 10

dataset:
  image_size: 224
  mask_size: 224
  eval_batch_size: 16
  train_transforms:
    03c_preprocessing:
      transforms:
        video: {flip: true}
  eval_transforms:
    02_clips: {n_frames: 6}
    04_protocol:
      transform:
        values: {protocol: videosaur_ytvis}
