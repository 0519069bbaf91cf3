"""Callables on one value or on one sample, for `SimpleTransform` and `Map` to run."""

from ocl_data.preprocessing.audio import DecodeAudio, LogMel, Resample, SpeedPerturb
from ocl_data.preprocessing.boxes import (
    AddBBoxFromInstanceMasks,
    AddEmptyBboxes,
    CanonicalizeBboxes,
    RescaleBboxes,
)
from ocl_data.preprocessing.features import DinoFeatures
from ocl_data.preprocessing.fields import (
    AddFields,
    CheckFormat,
    DropEntries,
    HasAtMostObjects,
    IsElementOfList,
    KeyInRange,
    MaskInstances,
    RandomSample,
    RenameFields,
    SampleFramesUsingIndices,
)
from ocl_data.preprocessing.images import (
    AddImageSize,
    Denormalize,
    NormalizeImage,
    OrigCenterCrop,
    PrepareImage,
)
from ocl_data.preprocessing.joint import (
    JointAugment,
    JointRandomResizedCropwithParameters,
    MultiCrop,
)
from ocl_data.preprocessing.labels import (
    ConvertCocoStuff164kMasks,
    ConvertToCocoSuperclasses,
    MergeCocoThingsAndStuff,
    VOCInstanceMasksToDenseMasks,
)
from ocl_data.preprocessing.masks import (
    AddEmptyMasks,
    AddSegmentationMaskFromInstanceMask,
    CompressMask,
    CompressedMaskToTensor,
    DenseMaskToTensor,
    InstanceMasksToDenseMasks,
    IntegerToOneHotMask,
    MaskToTensor,
    MultiMaskToTensor,
    PrepareMask,
    ResizeNearestExact,
)
from ocl_data.preprocessing.text import Tokenize, TokenizeText
from ocl_data.preprocessing.video import (
    Dequantize,
    FlowToTensor,
    NormalizeVideo,
    ToSingleFrameVideo,
    VideoToTensor,
)

__all__ = [
    "AddBBoxFromInstanceMasks",
    "AddEmptyBboxes",
    "AddEmptyMasks",
    "AddFields",
    "AddImageSize",
    "AddSegmentationMaskFromInstanceMask",
    "CanonicalizeBboxes",
    "CheckFormat",
    "CompressMask",
    "CompressedMaskToTensor",
    "ConvertCocoStuff164kMasks",
    "ConvertToCocoSuperclasses",
    "DecodeAudio",
    "Denormalize",
    "DenseMaskToTensor",
    "Dequantize",
    "DinoFeatures",
    "DropEntries",
    "FlowToTensor",
    "HasAtMostObjects",
    "InstanceMasksToDenseMasks",
    "IntegerToOneHotMask",
    "IsElementOfList",
    "JointAugment",
    "JointRandomResizedCropwithParameters",
    "KeyInRange",
    "LogMel",
    "MaskInstances",
    "MaskToTensor",
    "MergeCocoThingsAndStuff",
    "MultiCrop",
    "MultiMaskToTensor",
    "NormalizeImage",
    "NormalizeVideo",
    "OrigCenterCrop",
    "PrepareImage",
    "PrepareMask",
    "RandomSample",
    "RenameFields",
    "Resample",
    "RescaleBboxes",
    "ResizeNearestExact",
    "SampleFramesUsingIndices",
    "SpeedPerturb",
    "ToSingleFrameVideo",
    "Tokenize",
    "TokenizeText",
    "VOCInstanceMasksToDenseMasks",
    "VideoToTensor",
]
