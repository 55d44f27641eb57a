import cupy

KERNELS = cupy.RawModule(
    code="""
    extern "C" __global__ void illegal_write() { *(volatile int *)4096 = 1; }
    extern "C" __global__ void failing_assert() { assert(threadIdx.x > 0); }
    """
)

synchronize = cupy.cuda.runtime.deviceSynchronize


def work():
    assert cupy.ones(4).sum().item() == 4


def allocate(size):
    return cupy.empty(size, dtype=cupy.uint8)


def launch_illegal_write():
    KERNELS.get_function("illegal_write")((1,), (1,), ())


def launch_failing_assert():
    KERNELS.get_function("failing_assert")((1,), (1,), ())
