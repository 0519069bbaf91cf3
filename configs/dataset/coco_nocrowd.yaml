# COCO 2017, validated without crowd objects and with the Stuff-164k masks.
# Recipes: basic_coco, basic_image, dinosaur_coco, dinosaur_coco_randcrop, dinosaur_coco_origres, dinosaur_coco_imagenet_vit, slot_attention_coco, slate_coco, clip_coco, feature_reconstruction_coco, feature_reconstruction_coco_resnet, image_reconstruction_coco
defaults:
  - coco
  - _self_

val_shards: ${oc.env:DATASET_PREFIX}/coco2017/val_nocrowd
