# The out-of-distribution test set of ClevrTex.
# Recipes: basic_ids, basic_image, slot_attention_clevrtex, clevrtex
defaults:
  - base
  - _self_

val_shards: ${oc.env:DATASET_PREFIX}/clevrtex_outd/test
test_shards: ${oc.env:DATASET_PREFIX}/clevrtex_outd/test
fields: [image]  # Not all: `scene` holds lists of unequal lengths.
kinds:
  image: image
  mask: ids
