"""Bytes at fsspec URLs: ranges, retries, the cache, downloads and atomic publishing."""

from ocl_data.storage.cache import File as File
from ocl_data.storage.ranges import RangeReader as RangeReader
from ocl_data.storage.store import Store as Store
