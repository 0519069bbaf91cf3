"""Converters of episodes and tables: HDF5, `.npz`, folders, LeRobot, RLDS and Parquet."""
