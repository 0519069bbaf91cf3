"""Video files: which frames they hold, and how to decode a few of them from their packets."""
