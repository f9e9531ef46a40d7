"""The backend of torch.compile, which PyTorch finds by its name.

model = torch.compile(model, backend="snug", options={"memory_limit": "200MiB"})
"""

from ._backend import backend, reports
from ._report import Report

__all__ = ["Report", "backend", "reports"]
