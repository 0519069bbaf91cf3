"""From opened splits to batches: plan, workers, collation, batch memory and state."""
