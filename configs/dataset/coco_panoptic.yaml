# COCO 2017 with panoptic segments. Its test images have no public labels.
# Recipes: basic_image, ocb_coco, ctrlo_coco_panoptic
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/coco2017_panoptic/train
val_shards: ${oc.env:DATASET_PREFIX}/coco2017_panoptic/val
use_autopadding: true
kinds:
  image: image
  panoptic_mask: planes
  panoptic_bbox: boxes:of=image
