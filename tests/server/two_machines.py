"""Run in a network namespace of its own: makes a second one, and prints what clients see of workers on both."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import eagerly as eg

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import T0, T1, serving


def look(target, **options):
    with eg.connect(target, **options) as ctx:
        ctx.wait_for_workers(2)
        hosts = [address.rpartition(":")[0] for address in ctx.server_def.tasks.values()]
        return {"hosts": hosts, "copied": eg.asarray(7, device=T0).to_device(T1).to_device(T0).item()}


def main(stack):
    os.environ["EAGERLY_TOKEN"] = "two machines"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], **pipes))
    holder.stdout.readline()
    there = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    subprocess.run(["ip", "link", "add", "near", "type", "veth", "peer", "far", "netns", str(holder.pid)], check=True)
    for prefix, link, host in (([], "near", "10.9.0.1"), (there, "far", "10.9.0.2")):
        commands = f"link set lo up\naddr add {host}/24 dev {link}\nlink set {link} up\n"
        subprocess.run([*prefix, "ip", "-batch", "-"], input=commands, text=True, check=True)

    stack.enter_context(serving("coordinator", "--listen", "0.0.0.0:7000"))
    stack.enter_context(serving("worker", "--listen=0.0.0.0:7001", "--coordinator=127.0.0.1:7000", "--task=0"))
    stack.enter_context(
        serving("worker", "--listen=0.0.0.0:7002", "--coordinator=10.9.0.1:7000", "--task=1", prefix=there)
    )
    seen = {
        "joined": look("127.0.0.1:7000"),
        "relayed": look("127.0.0.1:7000", route="relay"),
        "listed": look({"worker": ["127.0.0.1:7001", "10.9.0.2:7002"]}),
    }
    try:
        look({"worker": [stack.enter_context(serving("worker")).address, "10.9.0.2:7002"]})
    except eg.errors.InvalidArgumentError as error:
        seen["loopback only"] = str(error)
    print(json.dumps(seen))


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        main(stack)
