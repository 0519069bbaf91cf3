# What `ocl_data.from_config` composes.
defaults:
  - dataset: ???
  - recipe: null
  - _self_
