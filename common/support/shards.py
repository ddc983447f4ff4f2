"""Under 03 a tensor may be a DTensor, of which each rank holds some rows. These take any kind."""

from torch import Tensor, nn


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(parameter, "full_tensor") for parameter in model.parameters())


def whole(tensor: Tensor) -> Tensor:
    """All ranks must call this together."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shard_like(tensor: Tensor, like: Tensor) -> Tensor:
    """This rank's rows of a tensor that every rank has whole. Nothing is sent."""
    if not hasattr(like, "full_tensor") or tensor.shape != like.shape:
        return tensor
    from torch.distributed.tensor import DTensor

    assert isinstance(like, DTensor)
    mesh = like.device_mesh
    rows = -(-len(tensor) // mesh.size())
    first = rows * mesh.get_local_rank()
    mine = tensor[first : first + rows].to(like.device, copy=True).contiguous()
    return DTensor.from_local(mine, mesh, like.placements, shape=like.shape, stride=like.stride())
