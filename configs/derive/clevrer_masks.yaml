# `proposal_ids` and `proposals`: the masks that CLEVRER's authors detected, for a split of clevrer.
frame_fields: [proposal_ids]
kinds: {proposal_ids: ids}
transforms:
  01_draw:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [video.mp4, annotation]
    transform:
      _target_: ocl_data.columns.clevrer_masks.ClevrerMasks
      path: ${oc.env:CLEVRER_PROPOSALS,data/clevrer/derender_proposals.zip}
