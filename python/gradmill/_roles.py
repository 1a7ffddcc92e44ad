"""Starts this process's part in a job, and ends it if the script dies."""

import os
import signal
import sys
import threading
from collections.abc import Mapping
from functools import cache
from types import TracebackType

from . import _hooks, _native
from ._errors import InvalidError, reason_text
from ._reading import Reader
from ._store import KVStore


def create(name: str = "local", *, settings: Mapping[str, object] | None = None) -> KVStore:
    """Opens a store.

    `dist_sync`, `dist_async` and `dist_device_sync` join the job that the `DMLC_*` variables
    describe, and return once all its nodes have. Where `DMLC_ROLE` is `server` or `scheduler`, they
    run that role instead, and then exit the script. `local` and `device` have a cluster of their
    own inside this process.

    `settings` overrides variables of the environment, as in `{"GRADMILL_TIMEOUT": 60}`.
    """
    if not isinstance(name, str):
        raise InvalidError(f"the type of a store is a string, not {name!r}")
    if _native.is_server_role(name, _as_text(settings)):
        run_server(settings=settings)
        sys.exit(0)
    _heed_sigterm()
    _abort_on_uncaught_exceptions()
    return KVStore(_native.Store(name, _as_text(settings)))


def connect(
    scheduler: str | None = None, *, settings: Mapping[str, object] | None = None
) -> Reader:
    """Opens a running job for reading, and returns once it has started.

    `scheduler` is its "host:port", by default that of the `DMLC_PS_ROOT_*` variables. `settings` is
    as for `create`.
    """
    if not isinstance(scheduler, str | None):
        raise InvalidError(f'the scheduler\'s address is "host:port", not {scheduler!r}')
    return Reader(_native.Store.connect(scheduler, _as_text(settings)))


def run_server(
    *,
    updater: _hooks.Updater | None = None,
    controller: _hooks.Controller | None = None,
    settings: Mapping[str, object] | None = None,
) -> None:
    """Runs the server or the scheduler, whichever `DMLC_ROLE` names, until the job ends.

    `updater` is as for `KVStore.set_updater`. `controller(id, body)` answers `send_command` with
    bytes or None. It also gets the ranks `worker` and `server` if it has such parameters.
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
    """The first process of a container would otherwise ignore it."""
    is_unhandled = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if os.getpid() == 1 and is_unhandled and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


@cache
def _abort_on_uncaught_exceptions() -> None:
    """Python joins its threads before it exits, and one of them may be waiting for the job."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier(kind, error, trace)
        # A prompt, or a console inside the program, goes on after it has shown an exception.
        if trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1"):
            _native.abort_open_stores(reason_text(error))

    sys.excepthook = hook
