# YouTube-VIS 2019. Validation is held out from the labelled videos.
# Recipes: basic_ytvis
defaults:
  - base
  - parts/video@_here_
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/ytvis2019/train
val_shards: ${oc.env:DATASET_PREFIX}/ytvis2019/val
test_shards: ${oc.env:DATASET_PREFIX}/ytvis2019/test
kinds:
  video: image
  segmentations: planes
  instance_bbox: boxes:of=video
