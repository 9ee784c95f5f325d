"""Moves the interpreter's code into a memfd, with ./libloader.so, and spins."""

import ctypes
import os
import sys
from pathlib import Path


def count() -> None:
    while True:
        pass


def main() -> None:
    loader = ctypes.CDLL("./libloader.so")
    for line in Path("/proc/self/maps").read_text().splitlines():
        if " r-xp " in line and line.endswith(os.path.realpath(sys.executable)):
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            loader.replace(b"memfd", ctypes.c_void_p(start), ctypes.c_size_t(end - start), ctypes.c_void_p(start))
    print("moved", flush=True)
    count()


main()
