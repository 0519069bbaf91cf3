"""From a model, or its saved slot masks, to a paper's scores, tables and figures."""

from ocl_data.evaluation.models import evaluate
from ocl_data.evaluation.results import Results

__all__ = ["Results", "evaluate"]
