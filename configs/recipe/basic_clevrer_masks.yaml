# @package _global_
# Like basic_video, with `proposal_ids`, whose ids hold within a frame only, for clevrer_masks.
defaults:
  - basic_video
  - _self_

dataset:
  train_transforms: &proposals
    02_0_pick_mask: null
    02_clips:
      fields: [video, proposal_ids]
    03a_masks:
      transform: {keys: proposal_ids}
  eval_transforms: *proposals
