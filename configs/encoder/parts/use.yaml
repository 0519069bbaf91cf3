# @package _global_
# What all encoders share.
encoder:
  _recursive_: false  # Only `precompute` builds a model.
  version: null
  keep_image: true  # false leaves the pictures out of training batches.
  pictures: null  # The fields to encode. By default, all that the recipe prepares.
  name: features
  batch_size: 32

dataset:
  encoder: ${encoder}
