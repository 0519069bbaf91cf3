# @package _global_
# DINO ViT-S/16, whose features are the smallest.
defaults:
  - parts/timm
  - _self_

encoder:
  checkpoint: vit_small_patch16_224.dino
