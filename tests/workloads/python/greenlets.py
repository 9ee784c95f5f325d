"""greenlets.py SECONDS: greenlets take turns, with 70% of their CPU time under `heavy` and 30% under `light`."""

import sys
import time

import gevent  # type: ignore[import]


def spin(seconds: float) -> None:
    end = time.process_time() + seconds
    while time.process_time() < end:
        sum(range(2000))


def heavy() -> None:
    spin(0.014)


def light() -> None:
    spin(0.006)


def serve(until: float) -> None:
    while time.process_time() < until:
        heavy()
        gevent.sleep(0)
        light()


def main() -> None:
    until = time.process_time() + float(sys.argv[1])
    gevent.joinall([gevent.spawn(serve, until) for _ in range(4)])
    time.sleep(0.2)


main()
