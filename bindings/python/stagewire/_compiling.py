"""Keeps torch.compile out of the calls that communicate."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def not_compiled(function: _Function) -> _Function:
    """As torch.compiler.disable, which would import Dynamo and add a wrapper to every call."""
    try:
        eval_frame: Any = torch._C._dynamo.eval_frame
        skip = eval_frame._FrameAction.SKIP
        strategy = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    except (AttributeError, TypeError):  # these are private, and a later torch may lack them
        return cast(_Function, torch.compiler.disable(function))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
