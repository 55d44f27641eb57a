import simframe

work, synchronize = simframe.run, simframe.synchronize


def allocate(size):
    return simframe.Buffer(size >> 30)


def launch_illegal_write():
    simframe.launch("fault_700")


def launch_failing_assert():
    simframe.launch("fault_710")
