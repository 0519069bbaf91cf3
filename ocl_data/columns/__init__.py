"""Changes a stored split: derives and drops columns, updates samples, and compacts."""
