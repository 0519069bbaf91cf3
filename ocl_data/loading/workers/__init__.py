"""Worker processes, and the memory through which they hand batches over."""
