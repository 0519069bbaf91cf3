# @package dataset
# CTRL-O's panoptic evaluation, for coco_panoptic.
defaults:
  - parts/protocol
  - _self_

mask_size: 320
train_transforms:
  pixels:
    transforms:
      image:
        antialias: true
        crop: random
eval_transforms:
  masks:
    transform:
      _target_: ocl_data.preprocessing.PreparePanopticMasks
      background: crowds
  pixels:
    transforms:
      image:
        antialias: true
  protocol:
    transform:
      values: {protocol: ctrlo_coco_panoptic}
