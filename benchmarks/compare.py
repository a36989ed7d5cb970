"""Times eagerly, TensorFlow servers, torch RPC and Ray in turn, and gives each one's best round."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from harness import WORKLOADS, print_table

HERE = Path(__file__).resolve().parent
OURS = {"eagerly": "auto", "eagerly, TLS": "tls", "eagerly, gRPC only": "grpc"}
PEERS = {"TensorFlow": "tensorflow_servers.py", "torch RPC": "torch_rpc.py", "Ray": "ray_actors.py"}
COLOURS = ["#0b5cad", "#6a4fb3", "#7fb2e5", "#e08a1e", "#b5443c", "#5a9367"]
ENVIRONMENT = {"PYTHONPATH": str(HERE), "GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}


def run(command):
    isolated = [sys.executable, HERE.parent / "tests/loopback_only.py", *command]
    done = subprocess.run(isolated, capture_output=True, text=True, timeout=600, env=os.environ | ENVIRONMENT)
    if done.returncode:
        raise SystemExit(f"{command[1]} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def speed(name, value):
    """More is better."""
    return 1 / value if WORKLOADS[name].amount is None else value


def plot(best, leads, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 0.55 * len(leads) + 1), layout="constrained")
    for place, (system, figures) in enumerate(best.items()):
        points = [
            (speed(name, figures[name]) / peak, row)
            for row, (name, peak) in enumerate(leads.items())
            if name in figures
        ]
        axes.scatter(*zip(*points, strict=True), label=system, color=COLOURS[place], marker="oPs^vD"[place], zorder=2)
    axes.axvline(1, color="grey", linewidth=1, zorder=1)
    axes.set(xscale="log", xlabel="speed relative to the best peer (right is faster)")
    axes.set_yticks(range(len(leads)), [WORKLOADS[name].meaning for name in leads])
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peers-python", default=sys.executable, help="an interpreter with tensorflow, torch and ray")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    commands = {name: [sys.executable, HERE / "quick.py", "--json", f"--transport={way}"] for name, way in OURS.items()}
    commands |= {name: [args.peers_python, HERE / "peers" / script] for name, script in PEERS.items()}
    best = {system: {} for system in commands}
    for _ in range(args.rounds):
        for system, command in commands.items():
            for name, value in run([*command, *args.workloads]).items():
                best[system][name] = max(value, best[system].get(name, value), key=lambda each: speed(name, each))
    peaks = {
        name: max(speed(name, best[peer][name]) for peer in PEERS if name in best[peer]) for name in args.workloads
    }
    rows = [
        [
            name,
            WORKLOADS[name].unit,
            *(best[system].get(name, "") for system in best),
            *(speed(name, best[ours][name]) / peak for ours in ("eagerly", "eagerly, TLS")),
        ]
        for name, peak in peaks.items()
    ]
    print_table(["workload", "unit", *best, "eagerly / best peer", "TLS / best peer"], rows)
    if args.plot:
        plot(best, peaks, args.plot)


if __name__ == "__main__":
    main()
