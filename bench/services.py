"""Real servers in native code, Go, Python and Java, and clients that keep them busy."""

import contextlib
import re
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rig import CHECKOUT, await_that, fetch, run, running

TEMPORARY = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
NGINX_CONFIG = f"""daemon off; pid nginx.pid; events {{}}
http {{ access_log off; {TEMPORARY} server {{ listen 127.0.0.1:8080; root .; location /status {{ stub_status; }} }} }}
"""
PROMETHEUS_CONFIG = "scrape_configs: [{job_name: own, scrape_interval: 1s, static_configs: [targets: [':9090']]}]"


@dataclass
class Service:
    name: str
    server: str
    client: str
    # It fails, or gives nothing, until the server is ready.
    ask: Callable[[], object]


def web(name: str, server: str, address: str, connections: int = 2) -> Service:
    return Service(name, server, f"wrk -t 1 -c {connections} -d 1h http://127.0.0.1:{address}", lambda: fetch(address))


def redis_requests() -> int:
    with socket.create_connection(("127.0.0.1", 6379)) as server:
        server.sendall(b"info stats\r\n")
        return int(re.findall(rb"total_commands_processed:(\d+)", server.recv(4096))[0])


def nginx_requests() -> int:
    return int(fetch("8080/status").splitlines()[2].split()[2])


REDIS = Service(
    "Redis", "redis-server --bind 127.0.0.1 --save ''", "redis-benchmark -l -n 1000000 -r 100000 -t set,get -q",
    lambda: "PONG" in run("redis-cli ping 2>&1 || true"),
)
NGINX = web("nginx", "nginx -p . -c nginx.conf -e stderr", "8080/page", connections=32)
ALL = [
    REDIS,
    NGINX,
    web("Go", "prometheus --config.file own.yml --web.listen-address 127.0.0.1:9090", "9090/api/v1/query?query=up"),
    web("Python", f"{sys.executable} -m http.server --bind 127.0.0.1 8081", "8081/"),
    web("Java", f"java '{CHECKOUT}/tests/workloads/java/Pages.java' 8082", "8082/"),
]


@contextlib.contextmanager
def serving(services: list[Service]) -> Iterator[None]:
    for name, content in [("page", "." * 4096), ("nginx.conf", NGINX_CONFIG), ("own.yml", PROMETHEUS_CONFIG)]:
        Path(name).write_text(content)
    with contextlib.ExitStack() as servers:
        for service in services:
            servers.enter_context(running(service.server))
            await_that(service.name, service.ask)
        yield


@contextlib.contextmanager
def loading(services: list[Service]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(running(service.client)) for service in services]
        yield
        if any(client.poll() is not None for client in clients):
            sys.exit("error: a client ended early")
