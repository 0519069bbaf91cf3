"""The two ways to run an epoch: planned, and streamed."""
