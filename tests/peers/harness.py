"""Times other libraries on the benchmark cases, in the format of the Rust harness.

A peer script hands its `Peer`s to `main`. Each is prepared in a process of its own, all at the same
time because compiling is the slow part. Timing starts once all are ready, one peer after another.

Import the library under test inside `prepare`: a missing one is then reported as missing, and CUDA
is not started before the fork. Keep it from reserving most of the GPU's memory, which it shares.

`run.sh` passes on its `--peers` as `PEER_VARIANTS`, and its `--time-limit` as `PEER_TIME_LIMIT`.
"""

import json
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection


@dataclass(frozen=True)
class Work:
    """What to time, and how to know that it is right."""

    run: Callable[[], object]
    """One sample. Returns once the device has finished."""
    check: Callable[[], None]
    """Runs the work again, and raises if its result differs from eager's."""
    samples: int = 100
    warm_up: int = 5
    divisor: int = 1
    """Divides each sample, for cases that report the time of one pass or token."""


@dataclass(frozen=True)
class Peer:
    """One variant of one case."""

    case: str
    variant: str
    prepare: Callable[[], Work]
    is_opt_in: bool = False
    """Whether it runs only when `PEER_VARIANTS` names it."""


def main(peers: Sequence[Peer]) -> int:
    """Measure the peers that the command line's filter selects, and return the exit status."""
    # Peers with the same `prepare` are the same work, which is measured once.
    groups: dict[Callable[[], Work], list[Peer]] = {}
    for peer in _select(peers):
        groups.setdefault(peer.prepare, []).append(peer)
    # Otherwise each process starts a compiler for every core, and they starve each other.
    share = max(2, len(os.sched_getaffinity(0)) // max(1, len(groups)))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(share))
    # The rest of the time is for measuring, so that a slow peer does not cost the others theirs.
    limit = os.environ.get("PEER_TIME_LIMIT")
    deadline = time.monotonic() + 0.85 * float(limit) if limit else None

    context = multiprocessing.get_context("fork")
    workers = []
    for group in groups.values():
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(group[0], theirs))
        process.start()
        theirs.close()
        workers.append((group, process, ours))
    # A worker that gives up sends its reason instead of `_READY`.
    replies = []
    for _, process, pipe in workers:
        replies.append(_receive(pipe, deadline))
        if replies[-1] != _READY:
            process.kill()

    failed = False
    for (group, process, pipe), reply in zip(workers, replies, strict=True):
        result = reply
        if reply == _READY:
            pipe.send(None)
            result = _receive(pipe, None)
        # It has said all that it will, and compilers' worker pools are slow to shut down.
        process.kill()
        process.join()
        failed |= "error" in result
        for peer in group:
            print(json.dumps({"case": peer.case, "variant": peer.variant, **result}), flush=True)
    return int(failed)


def _select(peers: Sequence[Peer]) -> list[Peer]:
    patterns = [part for argument in sys.argv[1:] for part in argument.split(",") if part]
    variants = [part for part in os.environ.get("PEER_VARIANTS", "").split(",") if part]
    return [
        peer
        for peer in peers
        if (not patterns or any(part in peer.case for part in patterns))
        and (peer.variant in variants if variants else not peer.is_opt_in)
    ]


_Message = dict[str, object]
_READY: _Message = {"ready": True}


def _receive(pipe: Connection, deadline: float | None) -> _Message:
    if deadline is not None and not pipe.poll(max(0.0, deadline - time.monotonic())):
        return {"error": "it was not ready within the time limit"}
    try:
        message: _Message = pipe.recv()
    except EOFError:
        return {"error": "its process died"}
    return message


def _serve(peer: Peer, pipe: Connection) -> None:
    try:
        start = time.monotonic()
        work = peer.prepare()
        seconds = time.monotonic() - start
        print(f"{peer.variant} of {peer.case} was ready in {seconds:.0f} s", file=sys.stderr)
        pipe.send(_READY)
        pipe.recv()
        pipe.send(_measure(work))
    except ModuleNotFoundError as error:
        pipe.send({"missing": error.name})
    except Exception as error:
        traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {error}"[:200]})


def _measure(work: Work) -> _Message:
    for _ in range(work.warm_up):
        work.run()
    micros = []
    for _ in range(work.samples):
        start = time.perf_counter_ns()
        work.run()
        micros.append((time.perf_counter_ns() - start) / 1e3 / work.divisor)
    work.check()
    micros.sort()
    tenth = len(micros) // 10
    return {
        "median_us": round(statistics.median(micros), 3),
        "p10_us": round(micros[tenth], 3),
        "p90_us": round(micros[-1 - tenth], 3),
        "samples": len(micros),
    }
