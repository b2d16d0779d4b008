"""The other side of `support.launch`: python -m tests.ranks RANKS FOLDER TIMEOUT.

Importing torch takes longer than a small job does, so it is imported once, the ranks are forked,
and each runs all of the cases.
"""

import gc
import json
import multiprocessing
import os
import pkgutil
import socket
import sys
import time
import traceback
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking for a GPU must not spoil the fork
gc.disable()  # until the fork, since imports leave little to collect

import torch
import torch.distributed as dist

from tests.faults import changing_the_model
from tests.probes import each_probe_once
from tests.support import flags, read_metrics
from torchtitan_like.cluster import world
from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.log import log, start_logging
from torchtitan_like.optim import offload, optimizer
from train import train


def use_gpu(rank, ranks):
    gpus = torch.cuda.device_count()
    if gpus < ranks:
        # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
        os.environ.update(
            NCCL_HOSTID=f"rank{rank}",
            NCCL_SOCKET_IFNAME="lo",
            NCCL_IB_DISABLE="1",
            NCCL_MAX_NCHANNELS="2",
            TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1",
        )
    torch.cuda.set_device(rank % gpus)


def share_worlds():
    """Among cases with the same degrees. NCCL's groups are slow to make, and gloo's poll."""
    worlds, join = {}, world.join_world

    def join_once(layout, comm):
        if layout.mesh_shape not in worlds:
            worlds[layout.mesh_shape] = join(layout, comm)
        return worlds[layout.mesh_shape]

    world.join_world = join_once


def share_gloo_thread():
    """Each group would have a thread that polls, and a hundred of those fill a core."""
    real = dist.ProcessGroupGloo
    device, init = real.create_default_device(), real.__init__

    def on_that_device(self, store, rank, size, timeout, **_):
        options = real._Options()
        options._devices, options._timeout = [device], timeout
        init(self, store, rank, size, options)

    real.__init__ = on_that_device


@contextmanager
def reusing_earlier_work(around):
    """On a CPU, a case reuses what is known of the model, unless `around` may change its code."""
    on_gpu = torch.cuda.is_available()
    with ExitStack() as stack:
        if on_gpu or around:
            stack.enter_context(changing_the_model())
        if not on_gpu:
            stack.enter_context(each_probe_once(around))
        yield


def run_case(case):
    saved = {"error": None, "shards": [], "metrics": []}
    around = pkgutil.resolve_name(case["around"]) if case["around"] else nullcontext
    with reusing_earlier_work(case["around"]), around() as notes:
        try:
            trainer = train(load_config(flags(case["settings"]) + case["more_flags"]))
        except UserError as error:
            saved["error"] = str(error)
        except Exception:
            saved["error"] = traceback.format_exc()
        else:
            for weight in trainer.weights:
                tensors = {"master": weight.master, **weight.state}
                bounds = [(each.start, each.stop) for each in weight.region]
                on_host = {kind: tensor.cpu().clone() for kind, tensor in tensors.items()}
                saved["shards"].append((weight.name, weight.shape, bounds, on_host))
            for name, x in (each for part in trainer.parts for each in part.named_buffers()):
                saved["shards"].append((name, x.shape, [(0, len(x))], {"master": x.cpu().clone()}))
    folder = Path(case["settings"]["job.dump_folder"])
    if dist.get_rank() == 0 and (folder / "metrics.jsonl").exists():
        saved["metrics"] = read_metrics(folder)
    return saved | {"notes": notes}


def run_rank(rank, ranks, folder, server):
    port, listening = server.getsockname()[1], None if rank else server.fileno()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    if not torch.cuda.is_available():
        offload.OFFLOAD_CHUNK_VALUES = 5000  # so that a small weight takes several chunks
        share_gloo_thread()
        optimizer.PACED_ON = {"cpu"}  # as on a GPU, so that a missing wait reads stale weights
    start_logging()
    if torch.cuda.is_available():
        use_gpu(rank, ranks)
    share_worlds()
    dist.init_process_group(
        "nccl" if torch.cuda.is_available() else "gloo",
        store=dist.TCPStore("127.0.0.1", port, ranks, rank == 0, master_listen_fd=listening),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=180),
    )
    # A rank that fails alone leaves the others stuck, and this group's timeout ends the launch.
    everyone = dist.new_group(backend="gloo", timeout=timedelta(seconds=30))
    for index, case in enumerate(json.loads((folder / "cases.json").read_text())):
        torch.compiler.reset()
        start = time.monotonic()
        torch.save(run_case(case), folder / f"{index}.{rank}.pt")
        log.info(f"case {index} took {time.monotonic() - start:.1f} s")
        dist.barrier(everyone)
    os._exit(0)  # shutting hundreds of groups down takes longer than the jobs did


def import_for_all_ranks(cases):
    """Import before the fork what each rank would import for itself."""
    for case in cases:
        if case["around"]:
            pkgutil.resolve_name(case["around"])
        if case["settings"].get("checkpoint.initial_load_path"):
            import_module("transformers.models.llama.configuration_llama")
            import_module("transformers.conversion_mapping")
        if case["settings"].get("validation.tasks"):
            import_module("torchtitan_like.runtime.tasks.harness")


def keep_to_own_cores():
    """Beside other workers of pytest, the ranks take turns on this worker's share of the cores.

    Ranks that wake each other across cores, or interrupt each other, use more CPU time.
    """
    if "PYTEST_XDIST_WORKER" not in os.environ or sys.platform != "linux":
        return
    worker = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    workers, cores = int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), sorted(os.sched_getaffinity(0))
    own_cores = cores[worker % workers :: workers]
    os.sched_setaffinity(0, own_cores or cores)  # with more workers than cores, some have none
    with suppress(OSError):  # a sandbox may have only the default policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def main(ranks, folder, timeout):
    if not torch.cuda.is_available():
        import_for_all_ranks(json.loads((folder / "cases.json").read_text()))
        if ranks > 1:
            keep_to_own_cores()
    server = socket.create_server(("127.0.0.1", 0))
    gc.freeze()  # or each rank's collections would go through all of torch, and copy its pages
    gc.enable()
    fork = multiprocessing.get_context("fork")
    processes = [
        fork.Process(target=run_rank, args=(rank, ranks, folder, server)) for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + timeout
    while not any(codes := [p.exitcode for p in processes]) and time.monotonic() < deadline:
        if None not in codes:
            return
        wait([p.sentinel for p, code in zip(processes, codes, strict=True) if code is None], 1)
    for process in processes:
        process.kill()
    sys.exit(f"exit codes: {[process.exitcode for process in processes]}")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))
