"""Readers of raw file formats, for any converter."""
