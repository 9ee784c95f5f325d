"""awaits.py SECONDS: asyncio tasks whose waits are known."""

import asyncio
import sys
from typing import AsyncIterator


async def reserve_stock(lock: asyncio.Lock) -> None:
    while True:
        async with lock:
            await asyncio.sleep(0.02)


async def next_job(jobs: "asyncio.Queue[int]") -> AsyncIterator[int]:
    while True:
        yield await jobs.get()


async def work() -> None:
    async for _ in next_job(asyncio.Queue()):
        pass


async def fetch_rates() -> None:
    await asyncio.sleep(0.03)


async def handle() -> None:
    await fetch_rates()


async def ask() -> None:
    while True:
        await asyncio.create_task(handle())


async def main() -> None:
    lock = asyncio.Lock()
    jobs = [reserve_stock(lock) for _ in range(8)] + [work() for _ in range(300)] + [ask() for _ in range(3)]
    tasks = [asyncio.create_task(job) for job in jobs]
    print("ready", flush=True)
    await asyncio.wait(tasks, timeout=float(sys.argv[1]))


asyncio.run(main())
