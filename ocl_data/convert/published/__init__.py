"""A converter for each published dataset."""
