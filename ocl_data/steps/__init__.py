"""The protocol of steps: all that the loader knows of them."""
