"""The entry points that start this process's role in a job: worker, reader or server.

This module also installs the hooks that end the role if the script fails or is terminated.
"""

import os
import signal
import sys
import threading
from collections.abc import Mapping
from functools import cache
from types import TracebackType
from typing import Any

from . import _hooks, _jobs, _native
from ._errors import InvalidError, reason_text
from ._readers import Reader, Snapshot
from ._store import KVStore

# The latest store that has joined a job. Process groups use it too.
_joined: _native.Store | None = None
# The store that `init_process_group` has opened, if any. `create` returns it instead of a new one.
_of_group: KVStore | None = None


def create(name: str = "local", *, settings: Mapping[str, object] | None = None) -> KVStore:
    """Opens a store.

    The types `dist_sync`, `dist_async` and `dist_device_sync` join the job that the `DMLC_*`
    variables describe, and return once all its nodes have joined. If `DMLC_ROLE` is `server` or
    `scheduler`, they run that role instead, and then exit the script. The types `local` and
    `device` run a cluster of their own inside this process.

    Under torchrun with no `DMLC_*` variables, the workers start a scheduler and servers themselves.
    After `init_process_group("gradmill")`, this returns the store that the process group uses.

    `settings` overrides environment variables, as in `{"GRADMILL_TIMEOUT": 60}`.
    """
    if not isinstance(name, str):
        raise InvalidError(f"the type of a store is a string, not {name!r}")
    if (mode := _native.job_mode(name)) is None:
        return _open(name, _as_text(settings))
    if _native.is_server_role(_as_text(settings)):
        run_server(settings=settings)
        sys.exit(0)
    global _joined
    if (kv := _of_group) is not None and kv._native.is_open():
        if settings or mode != "sync":
            raise InvalidError(
                'init_process_group("gradmill") has joined the job already, as dist_sync; create '
                "a store of another type, or with settings, before it"
            )
    elif _jobs.has_scheduler(_as_text(settings)) or not _jobs.is_under_torchrun():
        kv = _open(name, _as_text(settings))
    else:
        with _jobs.own_job(*_jobs.torchrun_store(), _as_text(settings)) as job:
            kv = _open(name, job)
    _joined = kv._native
    return kv


def store_for_group(meeting: Any, rank: int, workers: int) -> _native.Store:
    """Returns this process's store for a process group, and joins or starts a job if it has none.

    `meeting` is a `torch.distributed` store that all workers share. It is None for a subgroup,
    which cannot start a job because not all workers make the call.
    """
    global _of_group, _joined
    if _joined is None or not _joined.is_open():
        if meeting is None:
            raise InvalidError(
                "a gradmill subgroup of another backend needs the job first; call "
                'gradmill.create("dist_sync") on every rank'
            )
        if _jobs.has_scheduler({}):
            _of_group = _open("dist_sync", {"DMLC_WORKER_ID": str(rank)})
        else:
            with _jobs.own_job(meeting, rank, workers, {}) as job:
                _of_group = _open("dist_sync", job)
        _joined = _of_group._native
    if (_joined.rank, _joined.num_workers) != (rank, workers):
        raise InvalidError(
            f"this is rank {rank} of {workers} in torch.distributed, but worker "
            f"{_joined.rank} of {_joined.num_workers} in its gradmill job"
        )
    return _joined


def _open(name: str, settings: dict[str, str]) -> KVStore:
    _heed_sigterm()
    _abort_on_uncaught_exceptions()
    return KVStore(_native.Store(name, settings))


def connect(
    scheduler: str | None = None,
    *,
    reconnect: bool = False,
    settings: Mapping[str, object] | None = None,
) -> Reader:
    """Opens a running job for reading, and returns once the job has started.

    `scheduler` is the scheduler's "host:port", which by default comes from the `DMLC_PS_ROOT_*`
    variables. `settings` is as for `create`. With `reconnect`, a call that finds the job over waits
    for the next job at the same address, and reads from that job.
    """
    if not isinstance(scheduler, str | None):
        raise InvalidError(f'the scheduler\'s address is "host:port", not {scheduler!r}')
    return Reader(_native.connect(scheduler, _as_text(settings)), reconnects=reconnect)


def open_checkpoint(
    name: str = "latest", *, settings: Mapping[str, object] | None = None
) -> Snapshot:
    """Opens a checkpoint in `GRADMILL_CHECKPOINT_DIR` for reading, with no job.

    Its weights and rows are read into this process's memory. `settings` is as for `create`.
    """
    return Snapshot(_native.open_checkpoint(name, _as_text(settings)), None)


def run_server(
    *,
    updater: _hooks.Updater | None = None,
    controller: _hooks.Controller | None = None,
    settings: Mapping[str, object] | None = None,
) -> None:
    """Runs the server or the scheduler, whichever `DMLC_ROLE` names, until the job ends.

    `updater` is as for `KVStore.set_updater`. `controller(id, body)` answers `send_command` with
    bytes or None. If it has parameters named `worker` or `server`, they get the ranks of the sender
    and of this server.
    """
    _heed_sigterm()
    _native.run_server(
        _as_text(settings),
        None if updater is None else _hooks.for_updates(updater),
        None if controller is None else _hooks.for_commands(controller),
    )


def _as_text(settings: Mapping[str, object] | None) -> dict[str, str]:
    if not isinstance(settings, Mapping | None):
        raise InvalidError(f"settings maps the names of variables to values, but is {settings!r}")
    return {str(name): str(value) for name, value in (settings or {}).items()}


def _heed_sigterm() -> None:
    """Makes SIGTERM end the script if it is a container's PID 1, which ignores it by default."""
    is_unhandled = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if os.getpid() == 1 and is_unhandled and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


@cache
def _abort_on_uncaught_exceptions() -> None:
    """Installs, once, a hook that aborts all open stores if the script dies of an exception.

    Aborting at exit would be too late: Python first joins its threads, and one of them may be
    waiting for the job.
    """
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier(kind, error, trace)
        # An interactive prompt, or a console inside the program, also calls this hook, but keeps
        # running afterwards.
        if trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1"):
            _native.abort_open_stores(reason_text(error))

    sys.excepthook = hook
