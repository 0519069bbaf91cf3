# @package dataset
# DINOSAUR, for voc2007 and voc2012_trainaug.
defaults:
  - dinosaur_coco
  - parts/voc_masks
  - _self_

train_transforms:
  03b_preprocessing:
    transforms:
      image: {crop: random}
eval_transforms:
  protocol:
    transform:
      values: {protocol: dinosaur_voc}
      rules:
        02a_format_consistency: ${oc.select:dataset.eval_transforms.02a_format_consistency,null}
        02b_format_consistency: ${oc.select:dataset.eval_transforms.02b_format_consistency,null}
