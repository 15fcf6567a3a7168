"""A torch.distributed backend for pipeline parallelism, with stage verbs and shape-free values.

Installing the package is enough for ``init_process_group("stagewire")``. Every ``import torch``
imports this module, so the names below are loaded on first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stagewire._counters import Counters, counters
    from stagewire._exceptions import MismatchError, PeerError, TimeoutError
    from stagewire._handles import Handle, WaitQueue
    from stagewire._pipeline import Pipeline, Placement, Stage
    from stagewire._ring_exchange import enable_ring_exchange
    from stagewire._values import irecv, isend, recv, send

__all__ = [
    "Counters",
    "Handle",
    "MismatchError",
    "PeerError",
    "Pipeline",
    "Placement",
    "Stage",
    "TimeoutError",
    "WaitQueue",
    "counters",
    "enable_ring_exchange",
    "irecv",
    "isend",
    "recv",
    "send",
]
_MODULES = "_handles", "_values", "_pipeline", "_ring_exchange", "_counters", "_exceptions"


def __getattr__(name: str) -> object:
    if name in __all__:
        for module in _MODULES:
            defined = vars(importlib.import_module(f"{__name__}.{module}"))
            globals().update({key: defined[key] for key in __all__ if key in defined})
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
