"""Stages from torch.distributed.pipelining.pipeline(), whose values may skip stages."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn
from torch.distributed.pipelining import Pipe
from torch.utils._pytree import tree_flatten_with_path

from stagewire import _tied_weights
from stagewire._pipeline_stage import PipelineStage


def _words(name: object) -> str:
    """Roughly as the tracer names an input."""
    return re.sub(r"[\W_]+", "_", str(name)).strip("_").lower()


def _bind(inputs: list[fx.Node], args: Any, kwargs: dict[str, Any]) -> dict[fx.Node, Any]:
    """The tracer makes an input of each leaf of the example, named after its keys."""
    positional = tree_flatten_with_path(args)[0]
    values, free = {}, list(inputs)
    for number, (path, leaf) in enumerate(positional + tree_flatten_with_path(kwargs)[0]):
        keys = [_words(getattr(each, "key", getattr(each, "idx", each))) for each in path]
        if number < len(positional):
            fits = [each for each in free[:1] if _words(each.name).endswith("_".join(keys[1:]))]
        else:
            fits = [each for each in free if _words(each.name) == "_".join(keys)]
        if not fits:
            break
        free.remove(fits[0])
        values[fits[0]] = leaf
    else:
        if not any(each.users for each in free):
            return values
    raise TypeError(
        f"stagewire: the model was traced with the inputs {[each.name for each in inputs]}. "
        "Pass them as the example did, with the same keywords"
    )


class _TracedStage(PipelineStage):
    """Runs its part of the tracer's graph, and sends on every value that a later part reads."""

    def __init__(self, pipe: Pipe, module: nn.Module, index: int, *rest: Any, **keywords: Any):
        super().__init__(module, index, pipe.num_stages, *rest, **keywords)
        nodes = list(pipe.split_gm.graph.nodes)
        self._model_inputs = [each for each in nodes if each.op == "placeholder"]
        nodes = self._model_inputs + [each for each in nodes if each.op != "placeholder"]
        calls = [place for place, each in enumerate(nodes) if each.op == "call_module"]
        start, end = [*calls, len(nodes) - 1][index : index + 2]

        def crossing(place: int) -> list[fx.Node]:
            return [
                each for each in nodes[:place] if not each.users.keys().isdisjoint(nodes[place:])
            ]

        self._nodes, self._output = nodes[start:end], nodes[-1]
        self._received, self._sent = crossing(start), crossing(end)
        self.copies: dict[str, Tensor] = {}  # of weights that other stages have too

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Any:
        if self.has_backward:
            self._check_ties()
        if self.is_first:
            values = _bind(self._model_inputs, args, kwargs)
        else:
            values = dict(zip(self._received, args, strict=True))
        for node in self._nodes:
            is_stage = node.op == "call_module"
            call: Any = super().forward_maybe_with_nosync if is_stage else node.target
            values[node] = call(*fx.node.map_arg(node.args, values.__getitem__))
        if not self.is_last:
            return tuple(values[each] for each in self._sent)
        outputs: Any = fx.node.map_arg(self._output.args[0], values.__getitem__)
        if not isinstance(outputs, tuple | list):
            return outputs
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _check_ties(self) -> None:
        for name, weight in self.copies.items():
            if weight.requires_grad and id(weight) not in _tied_weights.copies_in_use():
                raise RuntimeError(
                    f"stagewire: several stages have a copy of {name}, and they would drift apart. "
                    "Keep a stagewire.TiedWeights(stagewire.shared_weights(stages), group)"
                )


def _set_weight(module: nn.Module, path: str, weight: nn.Parameter) -> None:
    parent, _, name = path.rpartition(".")
    setattr(module.get_submodule(parent), name, weight)


def build_stage(
    pipe: Pipe,
    stage_index: int,
    device: torch.device | str,
    group: dist.ProcessGroup | None = None,
    *,
    name: str | None = None,
    wrap: Callable[[nn.Module], nn.Module] | None = None,
) -> PipelineStage:
    """As pipe.build_stage(), but a value that skips stages is passed along through them.

    The first stage takes all of the model's inputs. `wrap` is given the stage's module once that
    is on `device`, and may return it under DDP or FSDP2. The stage takes that module over.
    """
    module: Any = pipe.build_stage(stage_index, torch.device(device), group).submod  # moves it
    # The tracer may give the first module the model's signature, which can swap its arguments.
    module.graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    own_name = next(key for key, each in pipe.split_gm.named_children() if each is module)
    paths = {
        next(iter(users.values())): users[own_name]
        for users in pipe.replicated_params
        if own_name in users
    }
    # It also leaves an unused copy under the weight's other names, which a checkpoint would save.
    present = dict(module.named_parameters(remove_duplicate=False))
    for users in pipe.replicated_params:
        for path in present.keys() & users.values() if own_name in users else ():
            _set_weight(module, path, present[users[own_name]])
    stage = _TracedStage(
        pipe, wrap(module) if wrap else module, stage_index, device, group, name=name
    )
    stage.copies = {weight: module.get_parameter(path) for weight, path in paths.items()}
    return stage


def shared_weights(stages: Iterable[PipelineStage]) -> dict[str, list[Tensor]]:
    """For TiedWeights: the copies that the tracer has made for these stages, from build_stage()."""
    copies: dict[str, list[Tensor]] = {}
    for stage in stages:
        if not isinstance(stage, _TracedStage):
            raise TypeError("stagewire: shared_weights() takes stages that build_stage() has made")
        for name, weight in stage.copies.items():
            copies.setdefault(name, []).append(weight)
    return copies
