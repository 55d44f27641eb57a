"""execnet sends this file's source to each xdist worker, and runs it there with `channel` defined."""

import sys

if __name__ == "__channelexec__":
    arguments = globals()["channel"].receive()
    controller_path = arguments[3]
    if controller_path is not None:
        sys.path[:] = controller_path
    from pytest_gpuflaky.xdist.relay import run_worker

    run_worker(globals()["channel"], arguments)
