"""A DTensor travels as its shard and its placements. Its mesh is the receiver's to name."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

# From the names of the sender's mesh's dimensions.
MeshFinder = Callable[[tuple[str, ...]], DeviceMesh | None]

_Ints = tuple[int, ...]
_Where = tuple[tuple[str, ...], _Ints, _Ints]  # a mesh's names and shape, and a place in it
FORM = tuple[torch.Tensor, tuple[_Ints, _Ints, list[tuple[str | int, ...]], _Where]]


def _placement_types() -> Any:
    return importlib.import_module("torch.distributed.tensor.placement_types")  # slow, so not above


def no_mesh(names: tuple[str, ...]) -> None:
    return None


def finder_of(mesh: DeviceMesh | None, get_mesh: Callable[..., Any] | None = None) -> MeshFinder:
    """Gives `mesh`, or its part with the sender's dimensions, or asks torch's callback."""
    if mesh is None and get_mesh is None:
        return no_mesh
    _placement_types()  # a receiver rebuilds only the types that it has imported
    if get_mesh:
        return lambda names: get_mesh(names, None)
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"stagewire: mesh is a {type(mesh).__name__}, not a DeviceMesh")

    def find(names: tuple[str, ...]) -> DeviceMesh:
        is_part = names and set(names) < set(mesh.mesh_dim_names or ())
        return mesh[names] if is_part else mesh

    return find


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of any tensor. Under no_grad(), writing to it changes the tensor."""
    return tensor.to_local() if hasattr(tensor, "device_mesh") else tensor  # type: ignore[no-any-return]


def dimension_names(mesh: DeviceMesh) -> tuple[str, ...]:
    return tuple(mesh.mesh_dim_names or ())


def _describe(placement: Any) -> tuple[Any, ...]:
    types = _placement_types()
    if type(placement) is types.Replicate:
        return ("replicate",)
    if type(placement) is types.Shard:
        return "shard", placement.dim
    if type(placement) is types._StridedShard:
        return "strided", placement.dim, int(placement.split_factor)
    if type(placement) is types.Partial:
        return "partial", placement.reduce_op
    raise TypeError(f"stagewire: a DTensor placed as {placement} cannot travel; redistribute it")


def _placement(name: str, *arguments: Any) -> Any:
    types = _placement_types()
    if name == "strided":
        dim, split_factor = arguments
        return types._StridedShard(dim, split_factor=split_factor)
    makers = {"replicate": types.Replicate, "shard": types.Shard, "partial": types.Partial}
    return makers[name](*arguments)


def take_apart(tensor: Any) -> tuple[Any, Any]:
    mesh = tensor.device_mesh
    with torch.no_grad():
        shard = tensor.to_local().detach()
    placements = [_describe(placement) for placement in tensor.placements]
    where = dimension_names(mesh), tuple(mesh.shape), tuple(mesh.get_coordinate() or ())
    return shard, (tuple(tensor.shape), tuple(tensor.stride()), placements, where)


def _check_mesh(mesh: DeviceMesh, theirs: Any, placements: list[Any]) -> None:
    names, shape, coordinate = theirs
    our_names, ours = dimension_names(mesh), tuple(mesh.get_coordinate() or ())
    if names != our_names and set(names) == set(our_names):
        raise ValueError(f"the sender's mesh has the dimensions {names}, but this has {our_names}")
    if len(shape) != mesh.ndim or len(ours) != mesh.ndim:
        raise ValueError(f"the sender's mesh has the shape {shape}, but this is {mesh}")
    for dim, placement in enumerate(placements):
        same = shape[dim] == mesh.shape[dim] and coordinate[dim] == ours[dim]
        if not same and not placement.is_replicate():
            raise ValueError(
                f"it is the shard at {coordinate} of a mesh of shape {shape}, "
                f"but this rank is at {ours} of one of shape {tuple(mesh.shape)}"
            )


def build(shard: torch.Tensor, context: Any, find_mesh: MeshFinder) -> Any:
    shape, stride, described, where = context
    mesh = find_mesh(where[0])
    if mesh is None:
        raise ValueError("this rank has named no mesh for it. Pass mesh= where it is received")
    placements = [_placement(*each) for each in described]
    _check_mesh(mesh, where, placements)
    dtensor = importlib.import_module("torch.distributed.tensor").DTensor
    return dtensor.from_local(
        shard, mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
    )
