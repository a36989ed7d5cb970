"""Who reads and flushes a link: the thread that waits, or the pump."""

import os
import socket
import threading
import time

import numpy as np

import eagerly as eg
from eagerly_core.transport.lanes import SocketLane
from eagerly_core.transport.link import Link
from eagerly_core.transport.mailbox import Mailbox
from eagerly_core.transport.shared_memory import Pool
from eagerly_server.worker.links import InboundLink
from support import T0, eventually


def test_a_wait_with_no_time_left_still_takes_what_is_in_the_socket(monkeypatch):
    monkeypatch.setattr(Link, "wake", lambda link: None)
    mailbox = Mailbox(lambda op_id: True)
    sender = Link(Pool())
    receiver = InboundLink(Pool(), 0, lambda nbytes: None, lambda op_id, *mail: mailbox.put(op_id, "peer", *mail))
    for link, end in zip((sender, receiver), socket.socketpair(), strict=True):
        link.attach(SocketLane(end), 0)
    sender.post(np.array(7), id=1, key="present")
    sender.flush()
    assert mailbox.take(1, "peer", "present", 0.0, lambda: None, receiver) == 7


def test_a_link_is_not_taken_for_tended_after_the_thread_that_woke_it_was_held_up(ctx, monkeypatch):
    """Queued work would wake nobody, and start only at the pump's next tick."""
    x = eg.ones((), device=T0)
    x.item()
    link, write = x.device._backend.link, os.write
    eventually(lambda: not link.hot)

    def write_and_lose_the_core(*arguments):
        written = write(*arguments)
        if threading.current_thread() is threading.main_thread():
            time.sleep(0.1)
        return written

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_and_lose_the_core)
        link.wake()
    eventually(lambda: not link.hot, timeout=3)


def test_the_pump_looks_less_often_only_while_the_program_flushes_by_itself(ctx, cluster):
    counter = eg.Variable(0, device=T0, shared_name="counted_without_a_wait")
    link, usual = counter.device._backend.link, Link.tend_seconds

    def read_often():
        for _ in range(100):
            counter.item()
        return link.tend_seconds > usual

    eventually(read_often)
    assert link.tend_seconds <= 4 * usual
    counter.assign_add(1)
    with eg.connect(cluster):
        seen = eg.Variable(0, device=T0, shared_name="counted_without_a_wait")
        eventually(lambda: seen.item() == 1)
    eventually(lambda: link.tend_seconds == usual)
