"""
Starts the ranks, with NCCL on GPUs and Gloo on the CPU, and terminates all of them when one fails.

torch's `elastic_launch` is not used, because it lacks three guarantees of this module:
- On a signal, it forwards that signal to the ranks and kills them after a timeout. A rank would receive the
  terminal's SIGINT twice, which aborts it, and a slow checkpoint write would be aborted.
- Its `ChildFailedError` lists only the failures of the local machine, as text. Here every machine raises the
  `DGODError` or `TrainingInterrupted` of the failed rank.
- With a static rendezvous, its agents do not monitor each other, so a lost machine is detected only when a
  collective of the ranks fails or times out.
"""

import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.utils import comm

from dgod_d2.engine.distributed.signal_handling import TrainingInterrupted, get_received_signal, handle_signals
from dgod_d2.errors import DGODError

START_METHOD = "spawn"

# The other ranks wait in a collective during stages that only the main rank runs.
_RANK_TIMEOUT = timedelta(hours=12)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)
# Launchers only poll, so a timeout means a lost machine. With _GRACE_SECONDS, all exit within a minute.
_MACHINE_TIMEOUT = timedelta(seconds=30)
_GRACE_SECONDS = 15
_POLL_SECONDS = 0.25

Job = Callable[[], Any]
Gather = Callable[[Any], list[Any]]


class _Topology(NamedTuple):
    machine_rank: int
    machine_count: int
    local_size: int  # ranks per machine

    def get_rank(self, local_rank: int) -> int:
        return self.machine_rank * self.local_size + local_rank


def launch_ranks(
    job: Job, *, cuda: bool, ranks_per_machine: int = 1, machines: int = 1, machine_rank: int = 0, url: str = "auto"
) -> None:
    """
    Run `job` on each rank. Under `torchrun` the ranks exist already, and only `job` and `cuda` are used.

    Args:
        job: a picklable function without arguments. A single rank runs it in the calling process.
        cuda: whether each rank uses one GPU.
        ranks_per_machine: the number of processes that this machine starts.
        machines: the number of machines.
        machine_rank: the index of this machine.
        url: `tcp://HOST:PORT` of machine 0, or "auto" for a free port on a single machine.
    """
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank_and_sizes = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        return _run_rank(job, cuda, None, *rank_and_sizes)
    if min(ranks_per_machine, machines) < 1:
        raise DGODError("--num-gpus and --num-machines must be at least 1; without a GPU the CPU is used.")
    if not 0 <= machine_rank < machines:
        raise DGODError(f"--machine-rank must be from 0 to {machines - 1}, not {machine_rank}.")
    if cuda and ranks_per_machine > torch.cuda.device_count():
        raise DGODError(f"--num-gpus is {ranks_per_machine}, but only {torch.cuda.device_count()} GPUs are visible.")
    if ranks_per_machine * machines > 1:
        return _run_machine(job, cuda, url, _Topology(machine_rank, machines, ranks_per_machine))
    with handle_signals():
        job()


def _run_machine(job: Job, cuda: bool, url: str, topology: _Topology) -> None:
    store = _rendezvous(url, topology)
    error_queue = mp.get_context(START_METHOD).SimpleQueue()
    arguments = (job, cuda, (store.host, store.port), topology, error_queue)
    context = mp.start_processes(_run_process, arguments, topology.local_size, join=False, start_method=START_METHOD)
    processes = {topology.get_rank(local_rank): process for local_rank, process in enumerate(context.processes)}
    with handle_signals(deferring=True):
        try:
            with _connect_launchers(store, topology) as gather:
                errors = _monitor_ranks(processes, error_queue, gather)
        finally:
            _terminate_ranks(list(processes.values()))
        # A rank that loses its peer fails too, with an uninformative traceback, so these two types take precedence.
        for error in errors:
            if isinstance(error, DGODError):
                raise error
        for error in errors:
            if isinstance(error, TrainingInterrupted):
                raise TrainingInterrupted(get_received_signal() or error.signal)
        if errors:
            raise RuntimeError("\n".join(map(str, errors)))


def _rendezvous(url: str, topology: _Topology) -> dist.TCPStore:
    """Return the store that launchers and ranks connect through, after every machine has joined it."""
    try:
        address = urlsplit("tcp://127.0.0.1:0" if url == "auto" and topology.machine_count == 1 else url)
        host, port = address.hostname, address.port
    except ValueError:
        host = port = None
    if host is None or port is None:
        raise DGODError(f"--dist-url must have the form tcp://<first machine>:<port>, not {url}.")
    keys = [f"layout/{machine_rank}" for machine_rank in range(topology.machine_count)]
    options = f"--num-machines {topology.machine_count} --num-gpus {topology.local_size}"
    try:
        store = dist.TCPStore(host, port, is_master=topology.machine_rank == 0, timeout=_RENDEZVOUS_TIMEOUT)
        store.set(keys[topology.machine_rank], options)
        other_options = {value.decode() for value in store.multi_get(keys)} - {options}
    except dist.DistError as error:
        raise DGODError(f"The rendezvous at --dist-url {url} failed: {str(error).splitlines()[0]}") from error
    if other_options:
        raise DGODError(f"This machine was started with {options}, but another with {other_options.pop()}.")
    return store


@contextmanager
def _connect_launchers(store: dist.Store, topology: _Topology) -> Iterator[Gather]:
    """Yield a function that all-gathers one object from the launcher process of each machine."""
    if topology.machine_count == 1:
        yield lambda value: [value]
        return

    def gather_objects(value: Any) -> list[Any]:
        values = [None] * topology.machine_count
        dist.all_gather_object(values, value)
        return values

    store = dist.PrefixStore("launchers", store)
    try:
        dist.init_process_group("gloo", None, _MACHINE_TIMEOUT, topology.machine_count, topology.machine_rank, store)
        yield gather_objects
    except RuntimeError as error:
        raise DGODError("Lost the connection to another machine. Restart all machines with --resume.") from error
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _monitor_ranks(processes: dict[int, BaseProcess], error_queue: Any, gather: Gather) -> list[BaseException]:
    """Wait until the ranks of all machines have finished or one has failed, and return the errors of all machines."""
    is_signal_forwarded = False
    while True:
        running = [process for process in processes.values() if process.is_alive()]
        has_failed = not error_queue.empty() or any(process.exitcode for process in processes.values())
        failed_by_machine, running_by_machine = zip(*gather((has_failed, bool(running))), strict=True)
        if any(failed_by_machine):
            return [error for errors in gather(_collect_errors(processes, error_queue)) for error in errors]
        if not any(running_by_machine):
            return []
        if get_received_signal() and not is_signal_forwarded:
            is_signal_forwarded = True
            for process in running:
                process.terminate()  # SIGTERM even after SIGINT, which a terminal has already sent to the ranks
        wait([process.sentinel for process in running], _POLL_SECONDS)


def _collect_errors(processes: dict[int, BaseProcess], error_queue: Any) -> list[BaseException]:
    exit_codes = {rank: process.exitcode for rank, process in processes.items() if process.exitcode}
    errors = {}
    while not error_queue.empty():
        rank, errors[rank] = error_queue.get()
    for rank, code in exit_codes.items():
        cause = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        error = TrainingInterrupted(-code) if code == -signal.SIGTERM else DGODError(f"Rank {rank} {cause}.")
        errors.setdefault(rank, error)
    return list(errors.values())


def _terminate_ranks(processes: list[BaseProcess]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def _run_process(
    local_rank: int, job: Job, cuda: bool, address: tuple[str, int], topology: _Topology, error_queue: Any
) -> None:
    """The entry point of a spawned rank."""
    rank, local_size = topology.get_rank(local_rank), topology.local_size
    torch.set_num_threads(max(torch.get_num_threads() // local_size, 1))
    try:
        store = dist.TCPStore(*address, timeout=_RENDEZVOUS_TIMEOUT)
        _run_rank(job, cuda, store, rank, topology.machine_count * local_size, local_size)
    except (DGODError, TrainingInterrupted) as error:
        error_queue.put((rank, error))
    except KeyboardInterrupt:
        error_queue.put((rank, TrainingInterrupted(signal.SIGINT)))
    except Exception:
        error_queue.put((rank, RuntimeError(f"Rank {rank} failed:\n{traceback.format_exc()}")))


def _run_rank(job: Job, cuda: bool, store: dist.Store | None, rank: int, world_size: int, local_size: int) -> None:
    if cuda:
        torch.cuda.set_device(rank % local_size)
    dist.init_process_group("nccl" if cuda else "gloo", None, _RANK_TIMEOUT, world_size, rank, store)
    # `comm.get_local_rank` reads this group, and Detectron2's 2021 release has no setter for it.
    comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(local_size)
    # Object collectives use this group. Detectron2 would create it with the default 30-minute timeout.
    gloo_group = dist.new_group(backend="gloo", timeout=_RANK_TIMEOUT)
    comm._get_global_gloo_group = lambda: gloo_group
    with handle_signals():
        job()
        comm.synchronize()
    dist.destroy_process_group()
