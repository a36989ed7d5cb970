"""A worker whose packets vanish, in network namespaces."""

import os
import subprocess
import sys

import pytest

from namespaces import hosts
from support import serving

CLIENT = """
import sys, time, eagerly as eg
context = eg.connect({"worker": sys.argv[2:]}, transport=sys.argv[1], failure_timeout=4)
near, far = (eg.Variable(0, device=task) for task in context.tasks())
for _ in range(2):
    context.sync()
    print("ready", flush=True)
    input()
    start = time.monotonic()
    far.assign_add(1)
    near.assign_add(far)
    try:
        print(near.item(), flush=True)
    except eg.errors.UnavailableError as error:
        print(error.task, time.monotonic() - start < 4 + 3, context.recover(), near.item(), flush=True)
"""


@pytest.mark.parametrize("transport", ["tcp", "grpc"])
def test_a_short_outage_is_survived_and_a_lasting_one_is_reported(transport):
    token = {"EAGERLY_TOKEN": "secret"}
    with (
        hosts(2) as (here, there),
        serving("worker", "--listen", f"{here.address}:0", env=token, prefix=here.prefix) as near,
        serving("worker", "--listen", f"{there.address}:0", env=token, prefix=there.prefix) as far,
        subprocess.Popen(
            [*here.prefix, sys.executable, "-c", CLIENT, transport, near.address, far.address],
            env=os.environ | token,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as client,
    ):

        def go_on_in_the_dark():
            assert client.stdout.readline() == "ready\n"
            there.ip("route", "add", "blackhole", here.address)
            print(file=client.stdin, flush=True)

        try:
            go_on_in_the_dark()
            with pytest.raises(subprocess.TimeoutExpired):
                client.wait(1.5)
            there.ip("route", "delete", "blackhole", here.address)
            assert client.stdout.readline() == "1\n"
            go_on_in_the_dark()
            assert client.stdout.readline() == "/job:worker/replica:0/task:1 True ['/job:worker/replica:0/task:0'] 1\n"
        finally:
            client.kill()
