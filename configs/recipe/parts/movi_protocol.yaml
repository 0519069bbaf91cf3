# @package _global_
# MOVi in VideoSAUR and SlotContrast: whole frames, flipped in training, and whole videos scored.
defaults:
  - video_protocol
  - _self_

dataset:
  train_transforms:
    00_0_check:
      shapes: {video: "T,S,S,3"}
    03c_preprocessing:
      transforms:
        video: {flip: true}
  eval_transforms:
    00_0_check:
      shapes: {video: "T,S,S,3", segmentations: "T,S,S,1"}
      without: [labelled]  # Such a split has void pixels, or frames without masks.
      advice: >-
        This recipe is for MOVi's videos with their masks: use dataset=movi_c or another of movi_a
        to movi_f.
    03a_masks:
      transform: {kind: ids}
