# @package _global_
evaluation:
  planes: null  # A number adds that many boolean planes of the true masks to each sample.
