"""Hydra composition and OmegaConf resolvers."""

from ocl_data.config.compose import from_config, instantiate
from ocl_data.config.resolvers import register_resolvers

__all__ = ["from_config", "instantiate", "register_resolvers"]
