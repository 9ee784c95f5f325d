"""Keeps 4 MiB more each second, until it is killed."""

import time

rows: list[bytes] = []


def load_rows() -> None:
    rows.append(b"x" * (1 << 20))


while True:
    load_rows()
    time.sleep(0.25)
