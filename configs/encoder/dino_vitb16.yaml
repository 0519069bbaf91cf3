# @package _global_
# DINO ViT-B/16: DINOSAUR and SPOT on COCO and VOC, and VideoSAUR on YouTube-VIS.
defaults:
  - parts/timm
  - _self_

encoder:
  checkpoint: vit_base_patch16_224.dino
