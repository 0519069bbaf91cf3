"""Callables on one value or on one sample, for `SimpleTransform` and `Map` to run."""

from typing import TYPE_CHECKING

from ocl_data.preprocessing.audio import DecodeAudio as DecodeAudio
from ocl_data.preprocessing.audio import LogMel as LogMel
from ocl_data.preprocessing.audio import Resample as Resample
from ocl_data.preprocessing.audio import SpeedPerturb as SpeedPerturb
from ocl_data.preprocessing.boxes import AddBBoxFromInstanceMasks as AddBBoxFromInstanceMasks
from ocl_data.preprocessing.boxes import AddEmptyBboxes as AddEmptyBboxes
from ocl_data.preprocessing.boxes import CanonicalizeBboxes as CanonicalizeBboxes
from ocl_data.preprocessing.boxes import RescaleBboxes as RescaleBboxes
from ocl_data.preprocessing.encoders import Encoder as Encoder
from ocl_data.preprocessing.encoders import TimmEncoder as TimmEncoder
from ocl_data.preprocessing.fields import AddFields as AddFields
from ocl_data.preprocessing.fields import CheckFormat as CheckFormat
from ocl_data.preprocessing.fields import DropEntries as DropEntries
from ocl_data.preprocessing.fields import HasAtMostObjects as HasAtMostObjects
from ocl_data.preprocessing.fields import IsElementOfList as IsElementOfList
from ocl_data.preprocessing.fields import KeyInRange as KeyInRange
from ocl_data.preprocessing.fields import MaskInstances as MaskInstances
from ocl_data.preprocessing.fields import RandomSample as RandomSample
from ocl_data.preprocessing.fields import RenameFields as RenameFields
from ocl_data.preprocessing.fields import SampleFramesUsingIndices as SampleFramesUsingIndices
from ocl_data.preprocessing.id_maps import PrepareCocoMasks as PrepareCocoMasks
from ocl_data.preprocessing.id_maps import PreparePanopticMasks as PreparePanopticMasks
from ocl_data.preprocessing.id_maps import PrepareVocMasks as PrepareVocMasks
from ocl_data.preprocessing.images import AddImageSize as AddImageSize
from ocl_data.preprocessing.images import Denormalize as Denormalize
from ocl_data.preprocessing.images import NormalizeImage as NormalizeImage
from ocl_data.preprocessing.images import OrigCenterCrop as OrigCenterCrop
from ocl_data.preprocessing.images import PrepareImage as PrepareImage
from ocl_data.preprocessing.joint import JointAugment as JointAugment
from ocl_data.preprocessing.joint import (
    JointRandomResizedCropwithParameters as JointRandomResizedCropwithParameters,
)
from ocl_data.preprocessing.joint import MultiCrop as MultiCrop
from ocl_data.preprocessing.labels import ConvertCocoStuff164kMasks as ConvertCocoStuff164kMasks
from ocl_data.preprocessing.labels import ConvertToCocoSuperclasses as ConvertToCocoSuperclasses
from ocl_data.preprocessing.labels import MergeCocoThingsAndStuff as MergeCocoThingsAndStuff
from ocl_data.preprocessing.labels import PrepareInstanceMasks as PrepareInstanceMasks
from ocl_data.preprocessing.labels import (
    VOCInstanceMasksToDenseMasks as VOCInstanceMasksToDenseMasks,
)
from ocl_data.preprocessing.mask_grid import MaskGrid as MaskGrid
from ocl_data.preprocessing.mask_resizing import PrepareClipMasks as PrepareClipMasks
from ocl_data.preprocessing.mask_resizing import PrepareMask as PrepareMask
from ocl_data.preprocessing.mask_resizing import ResizeNearestExact as ResizeNearestExact
from ocl_data.preprocessing.masks import AddEmptyMasks as AddEmptyMasks
from ocl_data.preprocessing.masks import (
    AddSegmentationMaskFromInstanceMask as AddSegmentationMaskFromInstanceMask,
)
from ocl_data.preprocessing.masks import CompressedMaskToTensor as CompressedMaskToTensor
from ocl_data.preprocessing.masks import CompressMask as CompressMask
from ocl_data.preprocessing.masks import DenseMaskToTensor as DenseMaskToTensor
from ocl_data.preprocessing.masks import InstanceMasksToDenseMasks as InstanceMasksToDenseMasks
from ocl_data.preprocessing.masks import IntegerToOneHotMask as IntegerToOneHotMask
from ocl_data.preprocessing.masks import MaskToTensor as MaskToTensor
from ocl_data.preprocessing.masks import MultiMaskToTensor as MultiMaskToTensor
from ocl_data.preprocessing.reencoding import ReencodeVideo as ReencodeVideo
from ocl_data.preprocessing.text import Tokenize as Tokenize
from ocl_data.preprocessing.text import TokenizeText as TokenizeText
from ocl_data.preprocessing.video import Dequantize as Dequantize
from ocl_data.preprocessing.video import FlowToTensor as FlowToTensor
from ocl_data.preprocessing.video import NormalizeVideo as NormalizeVideo
from ocl_data.preprocessing.video import ToSingleFrameVideo as ToSingleFrameVideo
from ocl_data.preprocessing.video import VideoToTensor as VideoToTensor
from ocl_data.preprocessing.video_protocols import PrepareVideoTruth as PrepareVideoTruth
from ocl_data.preprocessing.video_protocols import ResizeFramesNearest as ResizeFramesNearest

if not TYPE_CHECKING:  # Type checkers go by `as`.
    __all__ = [name for name, value in globals().items() if isinstance(value, type)]
