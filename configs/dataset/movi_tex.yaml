# MOVi-Tex. Its val has no masks, so it validates on test, as SlotDiffusion does.
# Recipes: basic_video_planes
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/movi_tex/train
val_shards: ${oc.env:DATASET_PREFIX}/movi_tex/test
test_shards: ${oc.env:DATASET_PREFIX}/movi_tex/test
kinds:
  video: image
  segmentations: planes
