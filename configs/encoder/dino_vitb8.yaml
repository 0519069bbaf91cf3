# @package _global_
# DINO ViT-B/8: VideoSAUR on MOVi, with encoder.attention_keys=true.
defaults:
  - parts/timm
  - _self_

encoder:
  checkpoint: vit_base_patch8_224.dino
