# @package _global_
# DINO ViT-S/8: DINOSAUR on MOVi.
defaults:
  - parts/timm
  - _self_

encoder:
  checkpoint: vit_small_patch8_224.dino
