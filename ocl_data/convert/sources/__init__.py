"""One module per raw dataset. Every `Source` with a `name` in here is found by itself."""
