"""Run any torch.distributed program, unchanged, as one rank of a cluster with emulated links."""

import argparse
import importlib.util
import os
import runpy
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from torchtitan_like.emulation import emulator
from torchtitan_like.errors import UserError, exit_on_user_error


def main() -> None:
    options = _parser().parse_args()
    with exit_on_user_error():
        if not options.module and not os.path.exists(options.program):
            raise UserError(f"There is no script {options.program}. For a module, put -m first.")
        if options.module and not _is_module(options.program):
            raise UserError(f"There is no module {options.program}. Install it, or check its name.")
        links = emulator.find_links(options.links, "--links")
        running = emulator.start(options.rank, options.ranks, links, not options.uneven_routing)
    running.keeps_gathered = options.keep_gathered
    _pose_as_torchrun(options.rank, options.ranks)
    _keep_the_emulated_group()

    sys.argv = [options.program, *options.arguments]
    began = time.perf_counter()
    try:
        if options.module:
            runpy.run_module(options.program, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.abspath(options.program))
            runpy.run_path(options.program, run_name="__main__")
    finally:
        _report(running, time.perf_counter() - began)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m torchtitan_like.emulation", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--ranks", type=int, required=True, metavar="N", help="of the whole job")
    add("--rank", type=int, default=0, metavar="N", help="the one to run (default: 0)")
    add("--links", metavar="NAME", help="a preset or a file (default: this GPU's preset)")
    add("--uneven-routing", action="store_true", help="leave the experts' loads to the router")
    add(
        "--keep-gathered",
        action="store_true",
        help="an all-gather in place leaves the other ranks' parts alone, as Megatron needs",
    )
    add("-m", dest="module", action="store_true", help="the program is a module")
    add("program", metavar="PROGRAM", help="a script")
    add("arguments", nargs=argparse.REMAINDER, metavar="...", help="the program's own")
    return parser


def _is_module(name: str) -> bool:
    """Look only for its package, since finding a submodule would import that too early."""
    return importlib.util.find_spec(name.partition(".")[0]) is not None


def _pose_as_torchrun(rank: int, ranks: int) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0")


def _keep_the_emulated_group() -> None:
    """Ignore the program's own start of a group, and the backend that it asks of a subgroup."""
    new_group = dist.new_group

    def emulated_group(
        ranks: Any = None, timeout: Any = None, *_: Any, group_desc: str | None = None, **__: Any
    ) -> Any:
        return new_group(ranks, timeout, group_desc=group_desc)

    for module in (dist, dist.distributed_c10d):
        module.init_process_group = lambda *_, **__: None  # type: ignore[attr-defined]
        module.new_group = emulated_group  # type: ignore[attr-defined]


def _report(running: emulator.Emulator, seconds: float) -> None:
    if running.device:
        torch.cuda.synchronize()
    busy, exposed = running.take_times()
    lines = [f"Emulated one rank for {seconds:.1f} s. Its losses and its weights are not real."]
    for axis, link_seconds in sorted(busy.items()):
        waited = f", of which {exposed[axis]:.3f} s exposed" if exposed else ""
        lines.append(f"  {axis}: {link_seconds:.3f} s on the links{waited}")
    print("\n".join(lines), file=sys.stderr)


if __name__ == "__main__":
    main()
