# @package _global_
# DINOv2 ViT-S/14: SlotContrast on MOVi-C.
defaults:
  - parts/timm
  - _self_

encoder:
  checkpoint: vit_small_patch14_dinov2.lvd142m
