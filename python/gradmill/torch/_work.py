"""Presents a collective in progress as the `Work` object that `torch.distributed` expects."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import Calling, Handle

# Each thread waits for one collective whose future has been requested. DDP requests one for each of
# its buckets.
_WAITERS = ThreadPoolExecutor(64, "gradmill-collective", Calling.mark_helper_thread)

# Older releases of PyTorch lose the methods of a subclass of `Work` on its way through C++.
_KEEPS_SUBCLASSES = torch.__version__ >= "2.16"


class Work(dist.Work):
    """A collective in progress, which the first call of `wait` finishes.

    Its outputs must not be read or changed until then.
    """

    def __init__(
        self, handle: Handle, name: str, uploads: list[Callable[[], object]], tensors: list[Tensor]
    ) -> None:
        super().__init__()
        self._handle, self._name, self._uploads, self._tensors = handle, name, uploads, tensors
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._future: torch.futures.Future[list[Tensor]] | None = None

    def for_pytorch(self) -> "Work":
        """Returns the object that a process group's method should return to PyTorch."""
        if _KEEPS_SUBCLASSES:
            return self
        work: Work = torch._C._distributed_c10d._create_work_from_future(self.get_future())  # type: ignore[assignment]
        return work

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def wait(self, timeout: object = None) -> bool:
        """Waits for the collective. `timeout` is ignored, because the job's own timeout applies."""
        with self._lock:
            try:
                with Calling(self._name):
                    self._handle.wait()
            except Exception as error:
                self._error = error
            uploads, self._uploads = self._uploads, []
            if self._error:
                raise self._error
            for upload in uploads:
                upload()
        return True

    def is_completed(self) -> bool:
        return bool(self.get_future().done())

    def result(self) -> list[Tensor]:
        return self._tensors

    def get_future(self) -> Any:
        if self._future is None:
            # A future that knows its devices makes the streams of its waiters wait for the uploads.
            devices = list({each.device for each in self._tensors if not each.is_cpu})
            self._future = torch.futures.Future(devices=devices)  # type: ignore[arg-type]
            _WAITERS.submit(self._complete, self._future)
        # C++ sees an exception of a Python future only by way of a callback that raises it.
        return self._future.then(lambda future: future.wait())

    def _complete(self, future: torch.futures.Future[Any]) -> None:
        try:
            self.wait()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(self._tensors)
