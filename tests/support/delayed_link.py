"""Stands in for a GPU's streams on a CPU. Each copy happens as late as the events allow."""

from collections import deque
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

from fusestep.offload import host, staging
from fusestep.offload.pinning import HostBlock
from fusestep.offload.pool import Pool


class Stream:
    def __init__(self, is_immediate=False):
        self.is_immediate, self.queue, self.enqueued, self.done = is_immediate, deque(), 0, 0

    def enqueue(self, work):
        self.queue.append(work)
        self.enqueued += 1
        if self.is_immediate:
            self.synchronize()

    def run_until(self, count):
        while self.done < count:
            work = self.queue.popleft()
            self.done += 1
            work()

    def synchronize(self):
        self.run_until(self.enqueued)

    def wait_event(self, event):
        self.enqueue(event.reach)

    def wait_stream(self, other):
        self.enqueue(partial(other.run_until, other.enqueued))


class Event:
    def __init__(self):
        self.reach = lambda: None

    def record(self, stream):
        self.reach = partial(stream.run_until, stream.enqueued)


class DelayedLink(host.HostLink):
    def __init__(self):
        self.device, self.inward, self.outward = torch.device("cpu"), Stream(), Stream()
        self.ahead = Stream()
        self.kernels, self.bytes_copied = Stream(is_immediate=True), 0
        self._pool = Pool(partial(HostBlock, -1), self.wait)

    def current(self):
        return self.kernels

    def join(self):
        """The host does not wait for a GPU's kernels, so copies back may still be on their way after a step."""
        self.inward.synchronize()
        self.inward.wait_stream(self.outward)

    def event(self):
        return Event()

    def copies(self, stream, pairs):
        self.bytes_copied += sum(target.nbytes for target, _ in pairs)
        return [partial(stream.enqueue, partial(target.detach().copy_, source.detach())) for target, source in pairs]


@contextmanager
def offloading(device, slot_bytes=2**12):
    """Even small tensors are offloaded and cut into windows. It gives the link."""
    link = DelayedLink() if device == "cpu" else host.link_to(torch.empty(0, device=device).device)
    with (
        mock.patch.object(host, "link_to", lambda each: link if each.type == device else None),
        mock.patch.object(host, "FEWEST_ELEMENTS", 100),
        mock.patch.object(staging, "SLOT_BYTES", slot_bytes),
        mock.patch.object(staging, "SLOTS", 3),
    ):
        yield link
