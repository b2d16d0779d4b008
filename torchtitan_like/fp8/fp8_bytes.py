"""A parameter that is stored, and all-gathered, as one byte a value. No TE is needed here."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
# What DTensor, FSDP and `Module.to` do to a parameter. None of it looks at the values.
_MOVES = {
    _aten.alias,
    _aten.as_strided,
    _aten.clone,
    _aten.copy_,
    _aten.detach,
    _aten.empty_like,
    _aten.new_zeros,
    _aten.slice,
    _aten.split,
    _aten.view,
    _aten._to_copy,
}


class Fp8Bytes(Tensor):
    """Shows autograd and FSDP an ordinary float dtype, so that its gradients have one too.

    The scale is not kept here: it is the same on all ranks, so it need not travel with the bytes.
    """

    bytes: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, bytes: Tensor, dtype: torch.dtype) -> "Fp8Bytes":
        return Tensor._make_wrapper_subclass(
            cls,
            bytes.shape,
            bytes.stride(),
            bytes.storage_offset(),
            dtype=dtype,
            device=bytes.device,
        )

    def __init__(self, bytes: Tensor, dtype: torch.dtype) -> None:
        self.bytes = bytes

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fp8Bytes({tuple(self.shape)}, as {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = dict(kwargs or {})
        if op.overloadpacket not in _MOVES or any(type(arg) is Tensor for arg in args):
            raise TypeError(f"{op} cannot work on FP8 bytes. Use the weight's fp32 master.")
        dtype = kwargs.pop("dtype", None) or args[0].dtype
        result = op(*tree_map_only(cls, lambda x: x.bytes, args), **kwargs)
        result = tree_map_only(Tensor, lambda x: cls(x, dtype), result)
        return return_and_correct_aliasing(op, args, kwargs, result)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["bytes"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict, dtype: torch.dtype, size: Any, stride: Any) -> "Fp8Bytes":
        return Fp8Bytes(inner["bytes"], dtype)

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], None]:
        rows = -(-size[0] // mesh.size())
        missing = rows - len(self.bytes)  # the last ranks' shards may be short
        shard = torch.nn.functional.pad(self.bytes, (0, 0, 0, missing)) if missing else self.bytes
        return (shard,), None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> "tuple[Fp8Bytes, tuple[Tensor]] | None":
        # After the first time, `out` already points at the storage that FSDP has just filled.
        return (Fp8Bytes(gathered[0], dtype), gathered) if out is None else None
