"""From a split and its steps to one rank's batches."""
