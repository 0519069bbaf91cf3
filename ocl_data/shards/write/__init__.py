"""Encodes samples, writes shards and indexes, and commits versions of a split."""
