"""brief.py SECONDS: every 40 ms a new thread sleeps for 300 ms, and ends."""

import select
import sys
import threading
import time

waits: list[int] = []


def nap() -> None:
    start = time.monotonic_ns()
    time.sleep(0.3)
    waits.append(time.monotonic_ns() - start)


end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    threading.Thread(target=nap).start()
    # Not a sleep, so that those are all the others'.
    select.select([], [], [], 0.04)
select.select([], [], [], 1)
print(f"count {len(waits)}\nwait_ns {sum(waits)}")
