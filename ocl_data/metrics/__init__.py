"""Scores of object discovery: plain functions, and each paper's rules as a torchmetrics Metric."""

from ocl_data.metrics.discovery import ObjectDiscovery
from ocl_data.metrics.functions import ari, fg_ari, mbo, miou, panoptic_quality
from ocl_data.metrics.masks import planes_to_ids, slots_to_ids
from ocl_data.metrics.protocols import PROTOCOLS, Protocol

__all__ = [
    "PROTOCOLS",
    "ObjectDiscovery",
    "Protocol",
    "ari",
    "fg_ari",
    "mbo",
    "miou",
    "panoptic_quality",
    "planes_to_ids",
    "slots_to_ids",
]
