"""Steps of a chain, and `Pipe`."""

from ocl_data.transforms.base import Transform
from ocl_data.transforms.basic import DuplicateFields, Filter, Map, SimpleTransform, Stream
from ocl_data.transforms.bucketing import Bucket
from ocl_data.transforms.combining import ConcatSequences, Mixup
from ocl_data.transforms.counting import Balance, Repeat, Shuffle, Skip, Take, Unbatch
from ocl_data.transforms.pipe import Pipe
from ocl_data.transforms.slicing import (
    PickOrientation,
    SampleConsecutive,
    SampleSlices,
    SplitConsecutive,
)
from ocl_data.transforms.video import DecodeRandomStridedWindow, DecodeRandomWindow, VideoDecoder
from ocl_data.transforms.windows import SpatialSlidingWindow

__all__ = [
    "Balance",
    "Bucket",
    "ConcatSequences",
    "DecodeRandomStridedWindow",
    "DecodeRandomWindow",
    "DuplicateFields",
    "Filter",
    "Map",
    "Mixup",
    "PickOrientation",
    "Pipe",
    "Repeat",
    "SampleConsecutive",
    "SampleSlices",
    "Shuffle",
    "SimpleTransform",
    "Skip",
    "SpatialSlidingWindow",
    "SplitConsecutive",
    "Stream",
    "Take",
    "Transform",
    "Unbatch",
    "VideoDecoder",
]
