"""Usage: launcher.py SIZE COMMAND... A launcher that starts quickly, and ends the rest when one rank fails.

STARTED lists the ranks that it really starts. With LENIENT, it ends none, and exits 0 whatever they do.
"""

import os
import subprocess
import sys
import tempfile

size, *command = sys.argv[1:]
with open(os.path.join(os.environ["SIMGPU_DIR"], "attempts.launches"), "ab") as counter:
    counter.write(b".")
shared = os.environ | {"WORLD_SIZE": size, "WORLD_FOLDER": tempfile.mkdtemp(dir=os.environ["SIMGPU_DIR"])}
numbers = os.getenv("STARTED", "").split() or map(str, range(int(size)))
ranks = [subprocess.Popen(command, env=shared | {"RANK": rank}, start_new_session=True) for rank in numbers]
status = 0
for _ in ranks:
    if os.wait()[1] and not os.getenv("LENIENT"):
        status = 1
        print("launcher: a rank has failed", file=sys.stderr, flush=True)
        for rank in ranks:
            rank.terminate()
        break
sys.exit(status)
