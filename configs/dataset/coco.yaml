# COCO 2017.
# Recipes: basic_coco, basic_image, dinosaur_coco, dinosaur_coco_randcrop, dinosaur_coco_origres, dinosaur_coco_imagenet_vit, slot_attention_coco, slate_coco, clip_coco, feature_reconstruction_coco, feature_reconstruction_coco_resnet, image_reconstruction_coco, dinosaur_coco_320, spot_coco, slotdiffusion_coco, videosaur_coco
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/coco2017/train
val_shards: ${oc.env:DATASET_PREFIX}/coco2017/val
test_shards: ${oc.env:DATASET_PREFIX}/coco2017/test
use_autopadding: true
kinds:
  image: image
  instance_mask: planes
  instance_bbox: boxes:of=image
  stuff_mask: planes
  stuff_bbox: boxes:of=image
