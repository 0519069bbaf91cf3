# @package dataset
# SAVi at 128 pixels, for clevrer.
defaults:
  - savi_clevrer
  - _self_

image_size: 128
