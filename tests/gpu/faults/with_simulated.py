import ctypes

import simframe

work, synchronize = simframe.run, simframe.synchronize


def allocate(size):
    pointer = ctypes.c_ulonglong()
    simframe._check(ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size)))


def launch_illegal_write():
    simframe.launch("fault_700")


def launch_failing_assert():
    simframe.launch("fault_710")
