# @package dataset
# SLATE, for the coco datasets.
defaults:
  - slot_attention_coco
  - _self_

train_transforms:
  03b_preprocessing:
    transforms:
      image: {crop: center}
