from pathlib import Path

import numpy
from numba import cuda

synchronize = cuda.synchronize


@cuda.jit
def write(array, position):
    array[position] = 1


def work():
    array = cuda.to_device(numpy.zeros(1))
    write[1, 1](array, 0)
    assert array.copy_to_host()[0] == 1


def allocate(size):
    return cuda.device_array(size, dtype=numpy.uint8)


def launch_illegal_write():
    write[1, 1](cuda.device_array(1), 1 << 40)


def launch_failing_assert():
    # Numba turns Python's assert into an exception, so the device's own has to come from C.
    source = Path("failing_assert.cu")
    source.write_text('extern "C" __device__ int fail(int *result) { assert(threadIdx.x > 0); return 0; }')
    fail = cuda.declare_device("fail", "int32()")

    @cuda.jit(link=[str(source)])
    def kernel():
        fail()

    kernel[1, 1]()
