"""What the benchmarks of cost share: their programs, their meters and their tables."""

import argparse
import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
MIB = 1 << 20
CPUS = len(os.sched_getaffinity(0))
Process = subprocess.Popen[bytes]


def absolute(path: str) -> str:
    return os.path.abspath(path)


def parser(description: str | None, rounds: int, seconds: int) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("sojourn", type=absolute)
    flags.add_argument("--rounds", type=int, default=rounds)
    flags.add_argument("--seconds", type=int, default=seconds, help="of each measurement")
    return flags


@contextlib.contextmanager
def isolated(own_pids: bool = True) -> Iterator[None]:
    """Runs this script again in namespaces of its own, in a folder that goes when it ends."""
    if "BENCH_IS_ISOLATED" not in os.environ:
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("SOJOURN_", "OTEL_"))}
        pids = ["--pid", "--fork", "--kill-child", "--mount-proc"] * own_pids
        command = ["unshare", "--mount", "--net", *pids, sys.executable, *sys.argv]
        os.execvpe("unshare", command, kept | {"BENCH_IS_ISOLATED": "1", "NO_PROXY": "*", "no_proxy": "*"})
    run("ip link set lo up")
    # The peers look for these.
    run("cd /sys/kernel; for each in debug:debugfs tracing:tracefs; do "
        "mountpoint -q ${each%:*} || mount -t ${each#*:} none ${each%:*}; done")
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    print(f"Linux {os.uname().release}, {CPUS} CPUs", *model, sep=", ", flush=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.chmod(folder, 0o755)
        yield


def run(line: str) -> str:
    return subprocess.run(line, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(workload: str) -> None:
    run(f"cc -O2 -pthread -o {workload} '{CHECKOUT}/tests/workloads/{workload}.c'")


@contextlib.contextmanager
def running(line: str, log: str = os.devnull) -> Iterator[Process]:
    """Ends the command's process group afterwards."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            ["bash", "-c", f"exec {line}"], stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(subprocess.TimeoutExpired):
                if process.poll() is None:
                    os.killpg(process.pid, number)
                    process.wait(10)


def send_line(process: Process) -> None:
    assert process.stdin
    process.stdin.write(b"\n")
    process.stdin.flush()


def await_that(what: str, holds: Callable[[], object], seconds: float = 60) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        with contextlib.suppress(OSError):
            if holds():
                return
        time.sleep(0.02)
    sys.exit(f"error: gave up waiting for {what}")


def fetch(address: str) -> str:
    with urllib.request.urlopen(f"http://127.0.0.1:{address}", timeout=20) as answer:
        return str(answer.read().decode())


def metric(text: str, pattern: str) -> float:
    """The sum of the series that begin with this."""
    return sum(float(line.rsplit(" ", 1)[1]) for line in text.splitlines() if re.match(f"sojourn_{pattern}", line))


@contextlib.contextmanager
def agent(sojourn: str, flags: str = "", cgroup: Path | None = None) -> Iterator[Process]:
    """Returns once it captures."""
    enter = f"""sh -c 'echo $$ >"{cgroup}/cgroup.procs" && exec "$@"' -""" if cgroup else ""
    with tempfile.TemporaryDirectory(dir=".") as data:
        with running(f"{enter} '{sojourn}' run --data-dir {data} {flags}") as process:
            await_that("the agent", lambda: fetch("9464/readyz"))
            yield process


def cpu_seconds(pid: int) -> float:
    """The process's own clock, which also has the threads that have ended."""
    return time.clock_gettime(~pid << 3 | 2)


def cpu_percent(process: Process, seconds: float) -> float:
    """Of one core, for the coming time."""
    before = cpu_seconds(process.pid)
    time.sleep(seconds)
    return (cpu_seconds(process.pid) - before) * 100 / seconds


def anonymous_mib(process: Process) -> float:
    return sum(map(int, re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()))) / 1024


def peak_anonymous_mib(process: Process, seconds: float) -> float:
    peak, end = 0.0, time.monotonic() + seconds
    while time.monotonic() < end:
        peak = max(peak, anonymous_mib(process))
        time.sleep(0.01)
    return peak


def bpf_objects() -> dict[tuple[str, int], int]:
    """The bytes of each map and program. A profiler needn't keep descriptors of its own."""
    listed = ((kind, one) for kind in ("map", "prog") for one in json.loads(run(f"bpftool -j {kind} show")))
    return {(kind, one["id"]): one.get("bytes_memlock", 0) for kind, one in listed}


@dataclass
class Memory:
    """In MiB. A ring is the kernel's, however often it is mapped."""

    anonymous: float = 0
    kernel: float = 0
    files: float = 0


def memory(process: Process, earlier: dict[tuple[str, int], int]) -> Memory:
    """`earlier` has the BPF objects from before its start."""
    found = Memory(kernel=sum(size for key, size in bpf_objects().items() if key not in earlier) / MIB)
    for region in re.split(r"\n(?=[0-9a-f]+-)", Path(f"/proc/{process.pid}/smaps").read_text()):
        size, resident, anonymous = (int(it) / 1024 for it in re.findall(r"\n(?:Size|Rss|Anonymous): +(\d+)", region))
        found.anonymous += anonymous
        found.kernel += size if "[perf_event]" in region else 0
        found.files += 0 if "anon_inode:" in region else resident - anonymous
    return found


class Figures:
    """What was measured of each contender, once in each round."""

    def __init__(self) -> None:
        self.values: dict[tuple[str, str], list[float]] = defaultdict(list)

    def note(self, who: str, what: str, value: float) -> None:
        self.values[who, what].append(value)

    def compare(self, what: str, ours: str, peer: str) -> None:
        """Adds their ratio in each round, if both ran."""
        for own, theirs in zip(self.values.get((ours, what), []), self.values.get((peer, what), [])):
            self.note(f"{ours} to {peer}", what, own / theirs)

    def show(self) -> None:
        """Prints the medians and the ranges, and forgets them."""
        for title in dict.fromkeys(what for _, what in self.values):
            print(f"\n{title}")
            for (who, what), values in self.values.items():
                if what == title:
                    median, least, most = map(short, (statistics.median(values), min(values), max(values)))
                    print(f"  {who:44} {median} ({least} to {most})")
        print(flush=True)
        self.values.clear()


def short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
