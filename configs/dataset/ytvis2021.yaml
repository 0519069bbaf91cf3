# YouTube-VIS 2021. Validation is held out from the labelled videos.
# Recipes: basic_ytvis, videosaur_ytvis, slotcontrast_ytvis
defaults:
  - base
  - parts/video@_here_
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/ytvis2021/train
val_shards: ${oc.env:DATASET_PREFIX}/ytvis2021/val
kinds:
  video: image
  segmentations: planes
  instance_bbox: boxes:of=video
