# CLEVRER with a detector's masks, which `ocl-data derive SHARDS proposals clevrer_masks` adds.
# Recipes: basic_clevrer_masks
# Run that on both splits, after `ocl-data index`.
defaults:
  - clevrer
  - _self_

fields: [video, proposal_ids]
kinds:
  proposal_ids: ids
