# @package dataset
# DINOSAUR with a centre crop, for the coco datasets.
defaults:
  - parts/imagenet@train_transforms.03b_preprocessing
  - parts/imagenet@eval_transforms.03b_preprocessing
  - parts/coco_masks
  - parts/name_protocol
  - _self_

image_size: 224
train_transforms:
  03b_preprocessing:
    transforms:
      image: {crop: center, flip: true}
eval_transforms:
  03b_preprocessing:
    transforms:
      image: {crop: center}
  protocol:
    transform:
      values: {protocol: dinosaur_coco}
      picture: ${oc.select:dataset.eval_transforms.03b_preprocessing.transforms.image,null}
      rules:
        03a_preprocessing: ${oc.select:dataset.eval_transforms.03a_preprocessing,null}
