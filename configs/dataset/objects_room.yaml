# Objects Room.
# Recipes: basic, basic_image, slot_attention_objects_room
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/objects_room/train
val_shards: ${oc.env:DATASET_PREFIX}/objects_room/val
test_shards: ${oc.env:DATASET_PREFIX}/objects_room/test
kinds:
  image: image
  mask: planes:background
