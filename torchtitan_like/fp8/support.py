"""Whether this machine can do what the config asks. FP8 never falls back to BF16."""

import ctypes
import importlib.util
import os
from pathlib import Path
from types import ModuleType

import psutil
import torch
from torch.torch_version import TorchVersion

from torchtitan_like.cluster.machine import compute_dtype, device_name
from torchtitan_like.config import Config
from torchtitan_like.errors import UserError
from torchtitan_like.log import log
from torchtitan_like.model.attention import has_varlen_kernel
from torchtitan_like.model.varlen import FLASH

# From the first, up to but not including the second.
TE_VERSIONS = ((2, 21), (3, 0))
TE_TESTED = (2, 21)

_FIRST_FP8_GPU = (8, 9)  # compute capability
_RECIPE_NEEDS = {"block": ((9, 0), "Hopper"), "mxfp8": ((10, 0), "Blackwell")}
_OR_NATIVE = 'Or set model.block = "native", which needs no Transformer Engine.'


def check_fp8(config: Config, device: torch.device) -> None:
    fp8, block = config.fp8, config.model.block
    name = device_name(device)
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    if block != "native" and device.type != "cuda":
        emulate = " Its FP8 runs anywhere with fp8.emulate, for testing." if fp8.enable else ""
        raise UserError(
            f"model.block = {block} needs an NVIDIA GPU, and there is none. {_OR_NATIVE}{emulate}"
        )
    if fp8.enable and not fp8.emulate:
        least, family = _RECIPE_NEEDS.get(fp8.recipe, (_FIRST_FP8_GPU, "Ada or Hopper"))
        if capability < least:
            raise UserError(
                f"fp8.enable with fp8.recipe = {fp8.recipe} needs {family} GPUs or later, and this "
                f"is a {name}. Choose another recipe, or turn fp8.enable off."
            )
        if fp8.recipe == "mxfp8" and capability >= (12, 0):
            raise UserError(
                f"Transformer Engine cannot train in MXFP8 on compute capability 12 ({name}). "
                'Set fp8.recipe = "current".'
            )
        if fp8.recipe == "block" and TorchVersion(torch.version.cuda or "0") < "12.9":
            raise UserError(
                f"fp8.recipe = block needs CUDA 12.9, and this torch has {torch.version.cuda}. "
                'Install a later build, or set fp8.recipe = "current".'
            )
        if fp8.attention != "off" and capability < (9, 0):
            raise UserError(f'fp8.attention needs Hopper or later, not a {name}. Set it to "off".')
    if block != "native":
        check_te_version(import_te().__version__)
    elif fp8.enable and not config.lora.rank:
        try:
            importlib.import_module("torchao.float8")
        except Exception as error:
            raise UserError(
                f"fp8.enable in the native block needs torchao, which does not import ({error}). "
                "Run: pip install 'torchao>=0.17'"
            ) from None


def choose_varlen_kernel(config: Config, device: torch.device) -> str:
    """Choose varlen.py's kernel, and say which. cuDNN's has to pass a check first."""
    asked, kernel, why = config.training.varlen_kernel, FLASH, ""
    if not has_varlen_kernel(device, compute_dtype(config.training, device), config.model.head_dim):
        why = "a varlen kernel needs a GPU, BF16, and a head size of 8, 16 ... 256"
        if asked != "auto":
            raise UserError(f'training.varlen_kernel is {asked}, but {why}. Set it to "auto".')
        log.info(f"masked attention: SDPA with the mask in memory, since {why}")
        return kernel
    if asked != "flash":
        try:
            if config.debug.deterministic:
                raise UserError("it does not support debug.deterministic")
            if not importlib.util.find_spec("transformer_engine"):
                raise UserError("Transformer Engine is not installed")
            import_te()
            from torchtitan_like.fp8.te_attention import CUDNN, check_cudnn

            check_cudnn(config.model, device, config.parallelism.context_parallel_degree > 1)
            kernel = CUDNN
        except Exception as error:  # TE has its own ways to lack a GPU or a version
            why = f" (cuDNN's is not used: {str(error).split('. ')[0][:200]})"
            if asked == "cudnn":
                raise UserError(f'Set training.varlen_kernel = "auto"{why}.') from None
    log.info(f"masked attention: {kernel}{why}")
    return kernel


def load_whole_cudnn() -> None:
    """Load every part of torch's cuDNN now. torch itself loads them lazily.

    TE 2.21 loads each part by name, and would get the system's. Parts of another cuDNN version
    fail to link with the ones that torch has loaded, or shadow them.
    """
    loaded = (Path(each.path) for each in psutil.Process().memory_maps())
    if main := next((path for path in loaded if path.name.startswith("libcudnn.so.")), None):
        os.environ.setdefault("CUDNN_HOME", str(main.parent))
        parts = main.parent.glob(f"libcudnn_*.so.{main.name.split('.')[2]}")
        # The others link to these two, also by name.
        for part in sorted(parts, key=lambda p: ("_graph" not in p.name, "_ops" not in p.name)):
            ctypes.CDLL(str(part))


def import_te() -> ModuleType:
    try:
        load_whole_cudnn()
        importlib.import_module("transformer_engine.pytorch")
    except Exception as error:  # a broken install raises all kinds, from its shared libraries
        fix = "Install it: pip install --no-build-isolation 'transformer-engine[pytorch]>=2.21,<3'."
        if "cublasLt" in str(error):
            fix = "It wants a newer cuBLAS than torch brought: pip install --upgrade nvidia-cublas."
        raise UserError(
            f"model.block asks for Transformer Engine, which does not import ({error}). {fix} "
            f"docs/fp8.md has the details. {_OR_NATIVE}"
        ) from None
    return importlib.import_module("transformer_engine")


def check_te_version(version: str) -> None:
    found = tuple(int(part) for part in version.split(".")[:2])
    least, beyond = TE_VERSIONS
    if not least <= found < beyond:
        raise UserError(
            f"Transformer Engine is at {version}, and model.block needs {least[0]}.{least[1]} or a "
            f"later {least[0]}.x. Install one of those. {_OR_NATIVE}"
        )
    if found != TE_TESTED:
        log.warning(f"Transformer Engine {version} is untried: run tests/gpu before a long job")
