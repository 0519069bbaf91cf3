"""Steps of a chain, and `Pipe`."""

from typing import TYPE_CHECKING

from ocl_data.plan.buckets import Buckets as Buckets
from ocl_data.plan.items import Items as Items
from ocl_data.steps.base import Batcher as Batcher
from ocl_data.steps.base import FieldFrames as FieldFrames
from ocl_data.steps.base import Frames as Frames
from ocl_data.steps.base import Transform as Transform
from ocl_data.steps.effect import Effect as Effect
from ocl_data.steps.fields import FieldInfo as FieldInfo
from ocl_data.steps.fields import Fields as Fields
from ocl_data.steps.halves import Drawn as Drawn
from ocl_data.steps.halves import Halves as Halves
from ocl_data.steps.pipe import Pipe as Pipe
from ocl_data.steps.stored_fields import StoredFields as StoredFields
from ocl_data.transforms.balance import Balance as Balance
from ocl_data.transforms.bucketing import Bucket as Bucket
from ocl_data.transforms.cameras import PrepareCameras as PrepareCameras
from ocl_data.transforms.clips import SampleClips as SampleClips
from ocl_data.transforms.clips import SplitClips as SplitClips
from ocl_data.transforms.combining import ConcatSequences as ConcatSequences
from ocl_data.transforms.combining import Mixup as Mixup
from ocl_data.transforms.consecutive import SampleConsecutive as SampleConsecutive
from ocl_data.transforms.consecutive import SplitConsecutive as SplitConsecutive
from ocl_data.transforms.filter import Filter as Filter
from ocl_data.transforms.filter import FilterPresent as FilterPresent
from ocl_data.transforms.functions import DuplicateFields as DuplicateFields
from ocl_data.transforms.functions import Map as Map
from ocl_data.transforms.functions import SimpleTransform as SimpleTransform
from ocl_data.transforms.functions import Stream as Stream
from ocl_data.transforms.orientation import PickOrientation as PickOrientation
from ocl_data.transforms.picking import PickField as PickField
from ocl_data.transforms.repeat import Repeat as Repeat
from ocl_data.transforms.require import RequireShapes as RequireShapes
from ocl_data.transforms.sample_slices import SampleSlices as SampleSlices
from ocl_data.transforms.shuffling import Shuffle as Shuffle
from ocl_data.transforms.shuffling import Unbatch as Unbatch
from ocl_data.transforms.spatial_windows import SpatialSlidingWindow as SpatialSlidingWindow
from ocl_data.transforms.take import Skip as Skip
from ocl_data.transforms.take import Take as Take
from ocl_data.transforms.take import TakePerWorker as TakePerWorker
from ocl_data.transforms.vectors import NormalizeVectors as NormalizeVectors
from ocl_data.transforms.video import DecodeRandomStridedWindow as DecodeRandomStridedWindow
from ocl_data.transforms.video import DecodeRandomWindow as DecodeRandomWindow
from ocl_data.transforms.video import VideoDecoder as VideoDecoder
from ocl_data.transforms.windows import Windows as Windows

if not TYPE_CHECKING:  # Type checkers go by `as`.
    __all__ = [name for name, value in globals().items() if isinstance(value, type)]
