import contextlib
import warnings

import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _alignment_hints_are_true(monkeypatch):
    """The interpreter ignores them, and a GPU faults on a false one."""
    from triton.runtime.interpreter import TensorHandle

    def check(handle, name, values):
        assert name != "tt.divisibility" or not (handle.data % values[0]).any()
        set_attr(handle, name, values)

    set_attr = TensorHandle.set_attr
    monkeypatch.setattr(TensorHandle, "set_attr", check)


@pytest.fixture
def gpu(monkeypatch):
    """Yields the simulation, or None on a real GPU."""
    if torch.cuda.is_available():
        yield None
        return
    import simulated_gpu

    monkeypatch.setattr("kvfold.paging.pool._LEAST_GPU_SLAB_BYTES", 1 << 14)
    monkeypatch.setattr("kvfold.kernels.offload.backend._HOST_SEGMENT_BYTES", 1 << 18)
    with simulated_gpu.simulated(monkeypatch) as simulation, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="triton")
        yield simulation


@pytest.fixture
def simulation(gpu):
    if not gpu:
        pytest.skip("it needs the simulated GPU")
    return gpu


@pytest.fixture
def never_waiting(gpu):
    """A context in which the host must not wait for the device."""

    @contextlib.contextmanager
    def context():
        if gpu:
            gpu.waits.clear()
            yield
            assert not gpu.waits
            return
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return context
