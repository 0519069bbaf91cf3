"""One runner, and one small module per raw dataset that only yields samples."""
