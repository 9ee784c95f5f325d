"""service.py PORT JOB: an HTTP server with a pool of workers and a timer. `GET /MS` does the job for so long."""

import asyncio
import queue
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Callable

WORKERS = 8
ANSWER = b"HTTP/1.0 200 OK\r\n\r\n"
cache_lock = threading.Lock()
connections: "queue.Queue[int]" = queue.Queue()
receipts: list[bytes] = []


def update_cache(ms: int) -> None:
    with cache_lock:
        time.sleep(ms / 1000)


def fetch_rates(ms: int) -> None:
    with socket.create_connection(("127.0.0.1", 8000), timeout=3600) as peer:
        peer.sendall(b"GET /%d HTTP/1.0\r\n\r\n" % ms)
        peer.recv(512)


def load_order(ms: int) -> None:
    connection = connections.get()
    fetch_rates(ms)
    connections.put(connection)


def score_items(ms: int) -> None:
    for _ in range(ms):
        sum(i * i for i in range(20000))


def keep_receipt(ms: int) -> None:
    """A long job keeps 2 KiB for each millisecond, and prints all that is kept."""
    if ms >= 10:
        receipts.append(b"x" * (ms << 11))
        print(sum(map(len, receipts)), flush=True)


async def fetch_quote(ms: int) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", 8000)
    writer.write(b"GET /%d HTTP/1.0\r\n\r\n" % ms)
    await reader.read(512)
    writer.close()


def length(request: bytes) -> int:
    return int(request.split()[1][1:]) if request else 0


def serve(client: socket.socket, job: Callable[[int], None]) -> None:
    with client:
        job(length(client.recv(512)))
        client.sendall(ANSWER)


def work(clients: "queue.Queue[socket.socket]", job: Callable[[int], None]) -> None:
    while True:
        serve(clients.get(), job)


def flush_metrics() -> None:
    while True:
        time.sleep(0.5)


async def run_event_loop(listener: socket.socket, blocks: bool) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ms = length(await reader.read(512))
        if blocks:
            fetch_rates(ms)
        else:
            await fetch_quote(ms)
        writer.write(ANSWER)
        writer.close()

    await (await asyncio.start_server(answer, sock=listener)).serve_forever()


def main(port: int, name: str) -> None:
    listener = socket.create_server(("127.0.0.1", port))
    threading.Thread(target=flush_metrics).start()
    if name in ("loop", "await"):
        asyncio.run(run_event_loop(listener, name == "loop"))
    jobs = {"lock": update_cache, "pool": load_order, "peer": fetch_rates, "gil": score_items, "leak": keep_receipt}
    job = jobs[name]
    if name == "pool":
        connections.put(1)
        connections.put(2)
        clients: "queue.Queue[socket.socket]" = queue.Queue()
        for _ in range(WORKERS):
            threading.Thread(target=work, args=(clients, job)).start()
        while True:
            clients.put(listener.accept()[0])
    executor = ThreadPoolExecutor(WORKERS)
    while True:
        executor.submit(serve, listener.accept()[0], job)


main(int(sys.argv[1]), sys.argv[2])
