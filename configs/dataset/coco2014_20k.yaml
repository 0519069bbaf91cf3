# COCO20k, for validation only.
# Recipes: basic_coco, basic_image, dinosaur_coco, dinosaur_coco_randcrop, dinosaur_coco_origres, dinosaur_coco_imagenet_vit, slot_attention_coco, slate_coco, clip_coco, feature_reconstruction_coco, feature_reconstruction_coco_resnet, image_reconstruction_coco
defaults:
  - base
  - _self_

val_shards: ${oc.env:DATASET_PREFIX}/coco2014/20k
use_autopadding: true
kinds:
  image: image
  instance_mask: planes
  instance_bbox: boxes:of=image
