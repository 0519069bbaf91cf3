# CLEVRER with a detector's masks, from `convert clevrer_masks`. Run `ocl-data index` on both splits.
# Recipes: basic_clevrer_masks
defaults:
  - clevrer
  - _self_

fields: [video, proposal_ids]
