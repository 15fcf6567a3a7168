"""What PipelineStage relies on in the private parts of torch's."""

import fnmatch
import functools
import inspect
import logging
from typing import Any

import torch
from torch.distributed import pipelining

# The versions on which the tests have passed.
TORCH_VERSIONS = "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"
# On any other, torch's stage must have these methods, with these parameters.
_RELIED_ON = {
    "clear_runtime_states": "",
    "_prepare_forward_infra": "num_microbatches *",
    "_prepare_backward_infra": "*",
    "get_fwd_recv_ops": "fwd_chunk_id",
    "get_fwd_send_ops": "fwd_chunk_id",
    "get_bwd_recv_ops": "bwd_chunk_id",
    "get_bwd_send_ops": "bwd_chunk_id",
    "set_local_fwd_input": "*",
    "get_local_bwd_output": "*",
    "set_local_bwd_input": "*",
    "_retrieve_recv_activations": "fwd_chunk_id",
    "forward_maybe_with_nosync": "args kwargs",
    "forward_one_chunk": "fwd_chunk_id args kwargs save_forward_output",
    "backward_maybe_with_nosync": "backward_type bwd_kwargs last_backward",
    "backward_one_chunk": "bwd_chunk_id loss full_backward last_backward",
    "backward_weight_one_chunk": "bwd_chunk_id last_backward",
    "scale_grads": "grad_scale_factor",
}
_RECORD_NAMES = "_forward_chunk_states", "fwd_cache"  # the second is the older


def _refusal(difference: str) -> RuntimeError:
    return RuntimeError(
        f"stagewire: PipelineStage relies on private parts of torch's, and in torch "
        f"{torch.__version__} {difference}. Upgrade Stagewire, or use torch's own PipelineStage"
    )


@functools.cache
def _check_methods(version: str) -> None:
    if ".".join(version.split(".")[:2]) in TORCH_VERSIONS:
        return
    for name, parameters in _RELIED_ON.items():
        method = getattr(pipelining.PipelineStage, name, None)
        if method is None:
            raise _refusal(f"{name}() is gone")
        found = " ".join(list(inspect.signature(method).parameters)[1:])
        if not fnmatch.fnmatchcase(found, parameters):
            raise _refusal(f"{name}() takes ({found}), and not ({parameters})")
    logging.getLogger("stagewire").warning(
        "stagewire: PipelineStage has not been tested with torch %s, "
        "but the private methods that it relies on are as it expects",
        version,
    )


def check() -> None:
    """Raises on an untested torch whose methods differ, and logs a line if they do not."""
    _check_methods(torch.__version__)


def forward_records(stage: pipelining.PipelineStage) -> dict[int, Any]:
    """What torch's stage keeps of each forward pass."""
    for name in _RECORD_NAMES:
        if name in vars(stage):
            return vars(stage)[name]  # type: ignore[no-any-return]
    raise _refusal(f"{_RECORD_NAMES[0]} is gone")
