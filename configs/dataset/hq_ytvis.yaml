# HQ-YTVIS. All splits are train videos of YouTube-VIS 2019.
# Recipes: basic_ytvis
defaults:
  - base
  - parts/video@_here_
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/hq_ytvis/train
val_shards: ${oc.env:DATASET_PREFIX}/hq_ytvis/val
test_shards: ${oc.env:DATASET_PREFIX}/hq_ytvis/test
kinds:
  video: image
  segmentations: planes
  instance_bbox: boxes:of=video
