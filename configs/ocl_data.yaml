# What `ocl_data.from_config` composes.
defaults:
  - dataset: ???
  - recipe: null
  - encoder: null
  - _self_
