# OVIS. Only its train split is labelled, so there is no evaluation split.
# Recipes: basic_ytvis
defaults:
  - base
  - parts/video@_here_
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/ovis/train
kinds:
  video: image
  segmentations: planes
  instance_bbox: boxes:of=video
