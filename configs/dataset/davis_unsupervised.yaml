# DAVIS 2017 at 480p with the masks of its unsupervised task.
# Recipes: basic_davis, davis_unsupervised
defaults:
  - davis
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/davis_unsupervised/train
val_shards: ${oc.env:DATASET_PREFIX}/davis_unsupervised/val
