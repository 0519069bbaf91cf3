# YouTube-VIS 2022, in its official splits.
# Recipes: basic_ytvis
defaults:
  - base
  - parts/video@_here_
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/ytvis2022/train
val_shards: ${oc.env:DATASET_PREFIX}/ytvis2022/val
test_shards: ${oc.env:DATASET_PREFIX}/ytvis2022/test
kinds:
  video: image
  segmentations: planes
  instance_bbox: boxes:of=video
