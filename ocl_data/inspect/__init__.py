"""Looks at shards and configs: what they hold, pictures of samples, and where time goes."""
