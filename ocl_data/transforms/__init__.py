"""Steps of a chain, and `Pipe`."""

from ocl_data.effect import Effect
from ocl_data.plan.buckets import Buckets
from ocl_data.plan.items import Items
from ocl_data.transforms.balance import Balance
from ocl_data.transforms.base import Batcher, Frames, StoredFields, Transform
from ocl_data.transforms.bucketing import Bucket
from ocl_data.transforms.combining import ConcatSequences, Mixup
from ocl_data.transforms.consecutive import SampleConsecutive, SplitConsecutive
from ocl_data.transforms.filter import Filter
from ocl_data.transforms.functions import DuplicateFields, Map, SimpleTransform, Stream
from ocl_data.transforms.orientation import PickOrientation
from ocl_data.transforms.pipe import Pipe
from ocl_data.transforms.repeat import Repeat
from ocl_data.transforms.sample_slices import SampleSlices
from ocl_data.transforms.shuffling import Shuffle, Unbatch
from ocl_data.transforms.take import Skip, Take
from ocl_data.transforms.video import DecodeRandomStridedWindow, DecodeRandomWindow, VideoDecoder
from ocl_data.transforms.windows import SpatialSlidingWindow

__all__ = [
    "Balance",
    "Batcher",
    "Bucket",
    "Buckets",
    "ConcatSequences",
    "DecodeRandomStridedWindow",
    "DecodeRandomWindow",
    "DuplicateFields",
    "Effect",
    "Filter",
    "Frames",
    "Items",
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
    "StoredFields",
    "Stream",
    "Take",
    "Transform",
    "Unbatch",
    "VideoDecoder",
]
