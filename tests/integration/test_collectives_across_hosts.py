"""Collectives between workers that share neither loopback nor Unix sockets."""

import contextlib
import os
import pathlib
import secrets
import subprocess
import sys

from namespaces import hosts
from support import serving

CLIENT = """
import sys
import eagerly as eg
from collective_answers import check_every_kind

with eg.connect({"worker": sys.argv[1:]}) as ctx:
    for shape in [(7, 5), (300_001,)]:
        check_every_kind(ctx.tasks(), shape)
    print(min(counters["peer_bytes_sent"] for counters in ctx.stats().values()))
"""


def bytes_transmitted(host):
    return int(subprocess.check_output([*host.prefix, "cat", "/sys/class/net/eth0/statistics/tx_bytes"]))


def test_every_collective_matches_numpy_across_network_namespaces():
    env = {"EAGERLY_TOKEN": secrets.token_hex(16), "PYTHONPATH": str(pathlib.Path(__file__).parents[1])}
    with hosts(4) as (client, *servers), contextlib.ExitStack() as stack:
        addresses = [
            stack.enter_context(serving("worker", "--listen", f"{host.address}:0", env=env, prefix=host.prefix)).address
            for host in servers
        ]
        command = [*client.prefix, sys.executable, "-c", CLIENT, *addresses]
        sent = int(subprocess.check_output(command, env=os.environ | env))
        assert 1 << 20 < sent < min(map(bytes_transmitted, servers))
