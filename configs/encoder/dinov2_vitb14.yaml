# @package _global_
# DINOv2 ViT-B/14: SlotContrast on MOVi-E and YouTube-VIS, and VideoSAUR's DINOv2 variants.
defaults:
  - parts/timm
  - _self_

encoder:
  checkpoint: vit_base_patch14_dinov2.lvd142m
