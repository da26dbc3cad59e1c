"""One round's allreduces, done so that they can be done again.

A failed ring leaves its buffer half reduced, and may go on writing to it. So each allreduce works
on a copy, and the script's tensor keeps its input until the result is in. The copy then holds the
result until the round is over, for any survivor that did not get it.

DDP's gradients exist twice already. So a bucket and its copy just swap their memory, and the bucket
is written again if its allreduce fails.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch.distributed import Work

from ftjobs.worker.adapter.torch_internals import can_swap_memory, swap_memory


class Line(Protocol):
    """The process group that a round reduces on: torchft's own, or the survivors'."""

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> Work: ...
    def errored(self) -> Exception | None: ...


@dataclass(eq=False)
class _Reduction:
    options: Any
    averaged: bool
    # The script's, until it has been given the result.
    tensor: torch.Tensor | None
    copy: torch.Tensor
    work: Work | Exception | None = None
    contributors: int = 0
    # If it is set, it can give the tensor its input back.
    contents: Any = None
    # While the tensor lacks its input: the first value, in which the gradient guard has its mark.
    first: torch.Tensor | None = None

    def fill_the_copy(self) -> torch.Tensor:
        assert self.tensor is not None
        self.give_the_input_back()
        if self.contents is None:
            return self.copy.copy_(self.tensor)
        self.first = self.tensor[:1].clone()
        swap_memory(self.tensor, self.copy)
        return self.copy

    def give_the_input_back(self) -> None:
        if self.tensor is not None and self.first is not None:
            self.contents.write_again()
            self.tensor[:1], self.first = self.first, None


class Reductions:
    """Every member makes the same allreduces in the same order, so a number identifies each.

    `on_error` returns once the round has been moved to another line, or never will be.
    """

    def __init__(
        self,
        line: Line,
        contributors: int,
        on_gpu: bool,
        spares: list[torch.Tensor],
        on_error: Callable[[], None],
    ) -> None:
        # Whoever holds it stops the round from starting or finishing any allreduce.
        self.lock = threading.RLock()
        self._line, self._contributors = line, contributors
        self._on_gpu, self._spares, self._on_error = on_gpu, spares, on_error
        self._all: list[_Reduction] = []
        # The first this many have been started on the current line, and have their result.
        self._started = self._finished = 0
        self._replaced: list[Work | Exception | None] = []
        self._to_host_stream: Any = None

    def make_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Takes the last round's if it fits, because touching new memory is slow."""
        if self._spares and _layout(spare := self._spares.pop(0)) == _layout(tensor):
            return spare
        with torch.inference_mode(False):
            if self._on_gpu:
                return torch.empty_like(tensor)
            return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)

    def start(
        self, tensor: torch.Tensor, copy: torch.Tensor, averaged: bool, contents: Any, options: Any
    ) -> Work:
        reduction = _Reduction(options, averaged, tensor.detach(), copy)
        if contents and can_swap_memory(tensor) and contents.exist_elsewhere():
            reduction.contents = contents
        with self.lock:
            self._all.append(reduction)
            self._start_the_rest()
            return _KeptWork(self, len(self._all) - 1, tensor)

    def deliver(self, number: int, divide: bool, timeout: timedelta | None = None) -> None:
        while True:
            with self.lock:  # until it is handed over, `move_to` can take a result back
                if self._finished > number:
                    self._hand_over(self._all[number], divide)
                    return
            try:
                self._finish_the_next(timeout)
            except Exception:
                with self.lock:  # the script, or its GradScaler, may yet look at the gradients
                    self._all[number].give_the_input_back()
                raise

    def __len__(self) -> int:
        return len(self._all)

    def delivered(self) -> int:
        """The number of allreduces up to the last whose result the script has taken."""
        return max((n for n, each in enumerate(self._all, 1) if each.tensor is None), default=0)

    def not_waited_for(self) -> list[int]:
        return [number for number, each in enumerate(self._all) if each.tensor is not None]

    def results(self) -> list[torch.Tensor]:
        """The sums that are in, waited for or not. Call it with the lock."""
        if self._to_host_stream:
            self._to_host_stream.synchronize()
        for each in self._all[self._finished :]:
            if self._on_gpu or not isinstance(each.work, Work) or not each.work.is_completed():
                break
            if self._outcome(each.work, self._line, None):
                break
            self._finished += 1
        return [each.copy for each in self._all[: self._finished]]

    def blanks(self) -> Callable[[int], torch.Tensor]:
        """Gives room for the result of each allreduce that has been started."""
        copies = [each.copy for each in self._all]
        return lambda number: torch.empty_like(copies[number])

    def move_to(
        self, line: Line, contributors: int, kept: int, received: list[torch.Tensor]
    ) -> None:
        """The first `kept` results stand, and `received` are those of them that this rank lacked.

        The rest are left to be reduced again.
        """
        self._finished = kept - len(received)
        unfinished = self._all[self._finished :]
        fresh = [torch.empty_like(each.copy) for each in unfinished[len(received) :]]
        for each, copy in zip(unfinished, received + fresh, strict=True):
            self._replaced.append(each.work)
            each.copy, each.work = copy, None
        self._started = self._finished = kept
        self._line, self._contributors = line, contributors

    def let_go(self) -> list[Work]:
        """Returns the collectives that nobody will wait for.

        It forgets the finished ones: each keeps its group's connections open, even after an abort.
        """
        with self.lock:
            works = self._replaced + [each.work for each in self._all[self._finished :]]
            self._replaced = []
            for each in self._all[: self._finished]:
                each.work = None
        return [work for work in works if isinstance(work, Work)]

    def spares(self) -> list[torch.Tensor]:
        return [] if self._on_gpu else [each.copy for each in self._all[: self._finished]]

    def _hand_over(self, reduction: _Reduction, divide: bool) -> None:
        if (tensor := reduction.tensor) is None:
            return
        if not (divide and reduction.averaged):
            tensor.copy_(reduction.copy)
        elif reduction.copy.device == tensor.device:
            torch.div(reduction.copy, reduction.contributors, out=tensor)
        else:
            tensor.copy_(reduction.copy).div_(reduction.contributors)
        reduction.contents = None  # it would keep the step's gradients in memory
        reduction.tensor, reduction.copy = None, self._to_host(reduction.copy)

    def _to_host(self, result: torch.Tensor) -> torch.Tensor:
        """Frees the GPU's memory. The copy goes to pinned memory, beside the script's own work."""
        if not result.is_cuda:
            return result
        stream = self._to_host_stream = self._to_host_stream or torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        result.record_stream(stream)
        with torch.cuda.stream(stream):
            return result.to("cpu", non_blocking=True)

    def _start_the_rest(self) -> None:
        for each in self._all[self._started :]:
            each.contributors = self._contributors
            try:
                each.work = self._line.allreduce([each.fill_the_copy()], each.options)
            except Exception as error:
                each.work = error
        self._started = len(self._all)

    def _finish_the_next(self, timeout: timedelta | None) -> None:
        with self.lock:
            self._start_the_rest()
            if (number := self._finished) == len(self._all):
                return
            reduction, line = self._all[number], self._line
            work = reduction.work
        assert work is not None
        if error := self._outcome(work, line, timeout):
            self._on_error()
        with self.lock:
            if reduction.work is work:  # or else it was moved meanwhile
                if error:
                    raise error
                self._finished = max(self._finished, number + 1)

    def _outcome(
        self, work: Work | Exception, line: Line, timeout: timedelta | None
    ) -> Exception | None:
        if isinstance(work, Exception):
            return work
        try:
            work.wait(*[timeout] if timeout else [])
        except Exception as error:
            return error
        # NCCL's wait only orders streams. This waits for the GPU, and tells of an abort.
        return line.errored() if self._on_gpu else None


class _KeptWork(Work):
    def __init__(self, reductions: Reductions, number: int, tensor: torch.Tensor) -> None:
        super().__init__()
        self._reductions, self._number, self._tensor = reductions, number, tensor

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._reductions.deliver(self._number, divide=True, timeout=timeout)
        return True

    def block_current_stream(self) -> None:
        self.get_future()

    def get_future(self) -> Any:
        future: torch.futures.Future[Any] = torch.futures.Future()
        try:
            self.wait()
            future.set_result([self._tensor])
        except Exception as error:
            future.set_exception(error)
        return future


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()
