"""many_tasks.py COUNT: so many asyncio tasks, which all wait."""

import asyncio
import sys


async def park(never: asyncio.Event) -> None:
    await never.wait()


async def main() -> None:
    never = asyncio.Event()
    tasks = [asyncio.create_task(park(never)) for _ in range(int(sys.argv[1]))]
    await asyncio.sleep(0)
    print("ready", flush=True)
    await asyncio.wait(tasks)


asyncio.run(main())
