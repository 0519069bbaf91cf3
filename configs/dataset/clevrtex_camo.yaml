# ClevrTex with one material for everything in a scene.
# Recipes: basic_ids, basic_image, slot_attention_clevrtex, clevrtex
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/clevrtex_camo/train
val_shards: ${oc.env:DATASET_PREFIX}/clevrtex_camo/val
test_shards: ${oc.env:DATASET_PREFIX}/clevrtex_camo/test
fields: [image]  # Not all: `scene` holds lists of unequal lengths.
kinds:
  image: image
  mask: ids
