"""Which items each rank gets at each step. It is all arithmetic, and needs only NumPy."""
