# Splits that `ocl-data convert videos` wrote. Name them, as in dataset.train_shards=outputs/mine/train.
defaults:
  - base
  - _self_
