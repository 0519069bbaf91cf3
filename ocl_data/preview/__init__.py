"""Pictures of samples, as a PNG grid, an HTML page or a notebook's output."""
