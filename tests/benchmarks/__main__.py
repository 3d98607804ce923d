"""Prints the tables of docs/performance.md. Usage: python -m tests.benchmarks [ROUNDS] [PART ...]

Each figure is a median. Every round starts new processes, and the contenders take turns.
"""

import json
import os
import platform
import resource
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from statistics import median

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 5
CONTENDERS = ("di_mcp", "sdk", "fastmcp")
TURNS = 8
QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_SHOW_SERVER_BANNER": "false"}
MIB = 2**20
AGAINST_OTHERS = "Path", "di-mcp", "SDK", "fastmcp", "Times as fast as the SDK"


def command(case, arguments):
    return [sys.executable, "-m", "tests.benchmarks.cases", case, json.dumps(arguments)]


def measure(case, **arguments):
    if case == "cold_start":
        arguments["launched"] = time.time()
    return json.loads(subprocess.check_output(command(case, arguments), env=os.environ | QUIET, timeout=1800))


def median_rates(*cases):
    """The turns are short, so that a slow spell of the machine falls on all contenders alike."""

    def turn(process):
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | QUIET}
    found = []
    for _ in range(ROUNDS):
        with ExitStack() as stack:
            processes = [stack.enter_context(subprocess.Popen(command(*each), **options)) for each in cases]
            found += [list(map(turn, processes)) for _ in range(1 + TURNS)][1:]  # The first warms up.
            for process in processes:
                process.communicate()
    return [median(each) for each in zip(*found, strict=True)]


def interleaved(*turns):
    """Return the rounds' results for each (case, arguments)."""
    return list(
        zip(*([measure(case, **arguments) for case, arguments in turns] for _ in range(ROUNDS)), strict=True)
    )


def medians(*turns):
    return [median(results) for results in interleaved(*turns)]


def everyone(case, contenders=CONTENDERS, **arguments):
    return [(case, {"contender": name, **arguments}) for name in contenders]


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def table(*titles):
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def counted(count, noun):
    return f"{count} {noun}{'s' * (count > 1)}"


def at_a_time(calls):
    return f"{counted(calls, 'call')} at a time"


def per_second(rate):
    return f"{rate:,.0f}/s"


def milliseconds(seconds, digits=0):
    return f"{seconds * 1000:,.{digits}f} ms"


def rates(name, target, counts):
    table(*AGAINST_OTHERS)
    for callers in counts:
        found = median_rates(*everyone("calls_per_second", target=target, callers=callers))
        row(f"{name}, {at_a_time(callers)}", *map(per_second, found), f"{found[0] / found[1]:.1f}")


def service(origin):
    table("Path", "di-mcp", "SDK", AGAINST_OTHERS[-1])
    for name, telemetry in (("As a service runs it", False), ("The same with OpenTelemetry", True)):
        for callers in (1, 64):
            arguments = {"target": f"{origin}/session", "callers": callers, "telemetry": telemetry}
            found = median_rates(
                *everyone("calls_per_second", ("di_mcp_service", "sdk_service"), **arguments)
            )
            row(f"{name}, {at_a_time(callers)}", *map(per_second, found), f"{found[0] / found[1]:.1f}")


def stdio(origin):
    rates("stdio", "stdio", (1, 64))


def http(origin):
    rates("HTTP with JSON replies", f"{origin}/mcp", (1, 64))


def session(origin):
    table(*AGAINST_OTHERS[:-1], "aiomcp", AGAINST_OTHERS[-1], "Times as fast as aiomcp")
    for callers in (1, 64):
        turns = everyone(
            "calls_per_second", (*CONTENDERS, "aiomcp"), target=f"{origin}/session", callers=callers
        )
        ours, sdk, _, aiomcp = found = median_rates(*turns)
        path = f"HTTP with a session, {at_a_time(callers)}"
        row(path, *map(per_second, found), f"{ours / sdk:.1f}", f"{ours / aiomcp:.2f}")


def sync(origin):
    table(*AGAINST_OTHERS)
    for name, target in (("stdio", "stdio"), ("HTTP", f"{origin}/mcp")):
        for threads in (1, 16):
            sdk = ("calls_per_second", {"contender": "sdk", "target": target, "callers": threads})
            ours, theirs = median_rates(
                ("sync_calls_per_second", {"target": target, "threads": threads}), sdk
            )
            path = f"Sync, {name}, {counted(threads, 'thread')}"
            row(path, per_second(ours), per_second(theirs), "-", f"{ours / theirs:.1f}")


def cold(origin):
    table(*AGAINST_OTHERS)
    measure("cold_start", contender="di_mcp")  # Fills the bytecode cache.
    results = interleaved(*everyone("cold_start"))
    seconds, memory = ([median(run[part] for run in runs) for runs in results] for part in (0, 1))
    cells = (f"{milliseconds(each)}, {mib:.0f} MiB" for each, mib in zip(seconds, memory, strict=True))
    row("Cold start", *cells, f"{seconds[1] / seconds[0]:.2f}")


def large(origin):
    table(*AGAINST_OTHERS)
    for name, target in (("stdio", "stdio"), ("HTTP", f"{origin}/mcp")):
        seconds = medians(*everyone("large_result", target=target, size=16 * MIB))
        row(f"A result of 16 MiB, {name}", *map(milliseconds, seconds), f"{seconds[1] / seconds[0]:.1f}")


def bounds(origin):
    table("A result of 32 MiB over stdio", "Receiving it", "Bounding it for a model")
    for name, arguments in (("Text", {"size": 32 * MIB}), ("Structured rows", {"rows": 32 * MIB // 128})):
        (rounds,) = interleaved(("bounding", {"arguments": arguments}))
        row(name, *(milliseconds(median(each), 1) for each in zip(*rounds, strict=True)))


def lookup(origin):
    print(f"\nA cached lookup of 1,000 tools takes {medians(('cached_lookup', {}))[0] * 1e6:.1f} µs.")


def scale(origin):
    table("What grows", "Smaller", "Larger", "Larger divided by smaller")
    one, many = medians(("discovery", {"delay": 1}), ("discovery", {"delay": 1, "clients": 20}))
    row("From 1 slow server to 20: time", milliseconds(one), milliseconds(many), f"{many / one:.1f}")
    for name, key, small in (
        ("1,000 tools to 10,000", "tools", 1000),
        ("20 clients to 200", "clients", 20),
        ("a result of 3.2 MiB to one of 32", "size", 32 * MIB // 10),
    ):
        for what, shown in (("time", milliseconds), ("memory", lambda size: f"{size / MIB:.1f} MiB")):
            turns = (("discovery", {key: size, "trace": what == "memory"}) for size in (small, small * 10))
            tenth, whole = medians(*turns)
            row(f"From {name}: {what}", shown(tenth), shown(whole), f"{whole / tenth:.1f}")


def callers(origin):
    table("Path", "A plain client", "A `per` client", "A tenant's client")
    for name, target in (("stdio", "stdio"), ("HTTP", f"{origin}/mcp")):
        for count in (1, 64):
            (rounds,) = interleaved(("rates_by_kind", {"target": target, "callers": count}))
            found = [per_second(median(each)) for each in zip(*rounds, strict=True)]
            row(f"{name}, {at_a_time(count)}", *[*found, "-"][:3])


def tenants(origin):
    table("10,000 tenants", "Descriptors", "Threads", "Memory", "Time for each")
    for name, path in (("JSON replies", "mcp"), ("Sessions", "session")):
        descriptors, threads, memory, seconds = measure(
            "many_tenants", target=f"{origin}/{path}", count=10_000
        )
        row(name, str(descriptors), str(threads), f"{memory:.0f} MiB", milliseconds(seconds, 1))
    few, many = (measure("adding_a_tenant", target=f"{origin}/mcp", among=among) for among in (100, 10_000))
    print(f"\nA new tenant takes {milliseconds(few, 1)} among 100, and {milliseconds(many, 1)} among 10,000.")


def floods(origin):
    table("The neighbour floods", "Median", "99th percentile")
    for name, kind in (
        ("Nothing", None),
        ("Its stderr", "stderr"),
        ("Stray output", "noise"),
        ("Pings", "ping"),
        ("Log messages", "notifications/message"),
        ("`list_changed`", "notifications/tools/list_changed"),
        ("Log messages, over HTTP", f"{origin}/flood"),
    ):
        (rounds,) = interleaved(("beside_a_flood", {"kind": kind}))
        row(name, *(milliseconds(median(each), 1) for each in zip(*rounds, strict=True)))


def neighbours(origin):
    table(
        "A tenant with 50 servers",
        "Memory kept",
        "Descriptors",
        "A neighbour's 99th percentile",
        "Its longest call",
    )
    for name, only in (("Every abuse", None), ("Deeply nested lists", "nested"), ("Dense floods", "dense")):
        (rounds,) = interleaved(("beside_a_tenant", {"target": f"{origin}/mcp", "only": only}))
        memory, descriptors, *seconds = map(median, zip(*rounds, strict=True))
        row(name, f"{memory:.0f} MiB", f"{descriptors:.0f}", *map(milliseconds, seconds))
    table("Callers who connect at once", "Time for all", "A neighbour's longest call")
    for count in (256, 2560):
        (rounds,) = interleaved(("reconnecting", {"target": f"{origin}/session", "callers": count}))
        row(f"{count:,}", *(milliseconds(median(each)) for each in zip(*rounds, strict=True)))


def main():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 20_000), most_files))
    versions = ", ".join(f"{name} {version(name)}" for name in ("mcp", "fastmcp", "aiomcp"))
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {versions}, {ROUNDS} rounds")
    command = [sys.executable, Path(__file__).with_name("server.py"), "http"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        origin = f"http://127.0.0.1:{int(server.stdout.readline())}"
        for part in (
            service,
            stdio,
            http,
            session,
            sync,
            cold,
            large,
            bounds,
            lookup,
            scale,
            callers,
            floods,
            neighbours,
            tenants,
        ):
            if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
                part(origin)


main()
