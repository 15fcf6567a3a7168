"""Points the CUDA calls that a framework hard-codes at the CPU. Nothing here communicates."""

import functools
from types import SimpleNamespace

import torch


def _cpu_for_cuda(value):
    return "cpu" if isinstance(value, str | torch.device) and "cuda" in str(value) else value


def _on_cpu(function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        keywords = {name: _cpu_for_cuda(value) for name, value in keywords.items()}
        return function(*map(_cpu_for_cuda, arguments), **keywords)

    return call


def cuda_to_cpu():
    for name in "empty", "ones", "tensor", "zeros":
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.to = _on_cpu(torch.Tensor.to)
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.cuda.current_stream = lambda: SimpleNamespace(synchronize=lambda: None)
    torch.cuda.is_current_stream_capturing = lambda: False


def pretend_one_gpu():
    """Megatron's start-up makes its parallel groups only where it counts a GPU."""
    torch.cuda.device_count = lambda: 1
    torch.cuda.set_device = lambda _: None
