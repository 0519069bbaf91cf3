"""Finds the shards at a location, and reads their samples."""
