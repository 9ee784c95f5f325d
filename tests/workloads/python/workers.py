"""workers.py COUNT: forks that many workers, which all wait while the last one works for a second."""

import os
import sys
import time


def last_worker() -> None:
    while time.process_time() < 1:
        sum(range(1000))


count = int(sys.argv[1])
reader, writer = os.pipe()
for nth in range(1, count + 1):
    pid = os.fork()
    if pid == 0:
        os.close(writer)
        if nth == count:
            last_worker()
        else:
            os.read(reader, 1)
        os._exit(0)
os.waitpid(pid, 0)
os.close(writer)
for _ in range(count - 1):
    os.wait()
