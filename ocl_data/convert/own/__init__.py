"""Converters of users' own files, and the layouts that those may have."""
