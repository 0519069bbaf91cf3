"""A module for each trainer that needs more of a loader than torch's `DataLoader` offers.

Each subclasses `torch_loader.TorchLoader`, which is all that Fabric and plain loops need, and
`loader.TrainerLoader` inherits from them all. A new trainer gets a module and a place there.
"""
