"""Bytes at fsspec URLs: ranges, retries, the cache, downloads and atomic publishing."""
