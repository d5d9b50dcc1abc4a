"""Loads the `python_host` library with ctypes, and checks its runners.

Usage: host.py SCENARIO LIBRARY
"""

import ctypes
import faulthandler
import importlib
import json
import random
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p

RUNNERS = ("stepper", "graphed", "optimized")
ELEMENTS = 8 * 64
# A warm-up, two traces and some replays.
CALLS = 7
# Importing torch from a cold disk is the slow part.
TIME_LIMIT_SECONDS = 150


class HostError(Exception):
    """An error that the library has returned."""


def load(path: str, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    library = ctypes.CDLL(path, mode)
    floats = POINTER(c_float)
    library.host_message.restype = c_char_p
    library.host_new.argtypes = [c_char_p]
    library.host_new.restype = c_void_p
    library.host_run.argtypes = [c_void_p, floats, floats, floats, c_size_t]
    library.host_report.argtypes = library.host_free.argtypes = [c_void_p]
    library.host_set_double_version.argtypes = [c_void_p, c_int]
    for name in ("run", "report", "free", "set_double_version"):
        getattr(library, f"host_{name}").restype = c_bool
    print(f"loaded the library with mode {mode:#x}")
    return library


class Model:
    """The library's model under one runner."""

    def __init__(self, library: ctypes.CDLL, runner: str) -> None:
        self.library, self.runner, self.calls = library, runner, 0
        self.handle = library.host_new(runner.encode())
        self.require(self.handle is not None)

    def require(self, has_succeeded: bool) -> None:
        if not has_succeeded:
            raise HostError(f"{self.runner}: {self.library.host_message().decode()}")

    def run(self, values: list[float]) -> tuple[list[float], list[float]]:
        """Returns the runner's output and eager's."""
        array = c_float * len(values)
        output, eager = array(), array()
        self.require(self.library.host_run(self.handle, array(*values), output, eager, len(values)))
        self.calls += 1
        return list(output), list(eager)

    def check_call(self) -> None:
        """Compares the runner with eager, on a new input."""
        output, eager = self.run([random.uniform(-1, 1) for _ in range(ELEMENTS)])
        label = f"{self.runner}, call {self.calls}"
        assert len(set(eager)) > ELEMENTS // 2, f"{label}: eager gives {eager[:8]}"
        tolerance = 1e-4 if self.runner == "optimized" else 0.0
        wrong = [(a, b) for a, b in zip(output, eager, strict=True) if not abs(a - b) <= tolerance]
        assert not wrong, f"{label}: {len(wrong)} values differ from eager's, such as {wrong[0]}"

    def check_report(self) -> None:
        """Fails unless every call but the first has launched a graph."""
        self.require(self.library.host_report(self.handle))
        report = json.loads(self.library.host_message())
        print(f"{self.runner}: {report['text']}")
        assert report["captures"] + report["replays"] == self.calls - 1, report
        assert self.runner == "stepper" or report["replays"] > 0, report
        assert report["fused"] == (self.runner == "optimized"), report

    def free(self) -> None:
        self.require(self.library.host_free(self.handle))


def models_of(library: ctypes.CDLL) -> list[Model]:
    return [Model(library, runner) for runner in RUNNERS]


def exercise(models: list[Model], between: Callable[[], None] = lambda: None) -> None:
    for _ in range(CALLS):
        for model in models:
            model.check_call()
            between()
    for model in models:
        model.check_report()


def free(models: list[Model]) -> None:
    for model in models:
        model.free()


class Torch:
    """Work for torch's own kernels and for cuBLAS, which is still queued at the runner's turn."""

    def __init__(self) -> None:
        self.torch = importlib.import_module("torch")
        print(f"imported torch {self.torch.__version__}")
        self.start()
        self.take_turn()

    def start(self) -> None:
        # Small integers make the product exact.
        x = self.torch.randint(-4, 5, (128, 128)).float()
        on_gpu = x.cuda()
        self.actual, self.expected = (on_gpu @ on_gpu).relu() + 1, (x @ x).relu() + 1

    def take_turn(self) -> None:
        assert self.torch.equal(self.actual.cpu(), self.expected), "torch's result is wrong"
        self.start()


def without_torch(path: str) -> None:
    models = models_of(load(path))
    exercise(models)
    free(models)
    assert "torch" not in sys.modules


def torch_first(path: str, mode: int = ctypes.RTLD_LOCAL) -> None:
    torch = Torch()
    models = models_of(load(path, mode))
    exercise(models, torch.take_turn)
    free(models)
    torch.take_turn()


def torch_last(path: str, mode: int = ctypes.RTLD_LOCAL) -> None:
    library = load(path, mode)
    older = models_of(library)
    exercise(older)
    torch = Torch()
    models = older + models_of(library)
    exercise(models, torch.take_turn)
    free(models)
    torch.take_turn()


def torch_before_the_first_call(path: str) -> None:
    """The loader has then seen torch's libraries by the time that a hook looks for the real one."""
    library = load(path)
    torch = Torch()
    models = models_of(library)
    exercise(models, torch.take_turn)
    free(models)


def torch_first_global(path: str) -> None:
    torch_first(path, ctypes.RTLD_GLOBAL)


def torch_last_global(path: str) -> None:
    torch_last(path, ctypes.RTLD_GLOBAL)


def second_thread(path: str) -> None:
    torch = Torch()
    models = models_of(load(path))
    with ThreadPoolExecutor(1) as worker:
        worker.submit(exercise, models).result()
        exercise(models, torch.take_turn)
        worker.submit(exercise, models).result()
    exercise(models, torch.take_turn)
    free(models)


def exit_with_live_runners(path: str) -> None:
    torch = Torch()
    exercise(models_of(load(path)), torch.take_turn)


def on_the_double(path: str) -> None:
    """The driver is global and comes first, as after `import torch`. It runs no kernels."""
    driver = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    library = load(path)
    table = ctypes.addressof(ctypes.c_char.in_dll(driver, "DRIVER_DOUBLE"))
    assert library.host_set_double_version(table, 13000)
    for model in models_of(library):
        for _ in range(CALLS):
            model.run([0.0] * ELEMENTS)
        try:
            model.run([0.0] * (ELEMENTS + 1))
        except HostError as error:
            assert "reshape" in str(error), error
        else:
            raise AssertionError("an input of the wrong size was accepted")
        model.check_report()
        model.free()


def main() -> None:
    scenario, path = sys.argv[1:]
    # A crash or a hang prints where it is. The alarm also ends a hang in the process's exit.
    faulthandler.enable()
    faulthandler.dump_traceback_later(TIME_LIMIT_SECONDS - 1)
    signal.alarm(TIME_LIMIT_SECONDS)
    random.seed(0)
    globals()[scenario](path)
    print(f"{scenario} has passed")


if __name__ == "__main__":
    main()
