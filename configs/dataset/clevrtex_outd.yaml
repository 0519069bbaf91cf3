# The out-of-distribution test set of ClevrTex.
defaults:
  - base
  - _self_

val_shards: ${oc.env:DATASET_PREFIX}/clevrtex_outd/test
test_shards: ${oc.env:DATASET_PREFIX}/clevrtex_outd/test
fields: [image]  # Not all: `scene` holds lists of unequal lengths.
