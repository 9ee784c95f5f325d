"""Fills asyncio's set of tasks with what is no task, and awaits through a chain far deeper than is read."""

import asyncio
import weakref
from typing import Any


class Impostor:
    pass


async def descend(depth: int) -> None:
    await (descend(depth - 1) if depth else asyncio.sleep(999))


async def main() -> None:
    known: Any = getattr(asyncio.tasks, "_all_tasks")
    impostors = [Impostor() for _ in range(20_000)]
    known.data.update([weakref.ref(it) for it in impostors], range(20_000), map(str, range(20_000)))
    deep = asyncio.create_task(descend(500))
    print("ready", flush=True)
    await deep


asyncio.run(main())
