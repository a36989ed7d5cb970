"""Tokens, TLS, the memory limit, and clients that share a worker."""

import contextlib
import os
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import eagerly as eg
from certificates import issue
from eagerly import errors
from eagerly_core.transport.dialed_link import random_id
from eagerly_core.transport.framing import LENGTH
from eagerly_core.transport.protocol import WORKER_SERVICE
from eagerly_core.transport.rpc import Stub
from eagerly_core.transport.security import Security
from eagerly_protos.v1.worker_pb2 import Endpoint, Frame, OpenLinkRequest
from support import LOCAL, PLUGINS, T0, T1, TASKS, eventually, free_port, serving

TOKEN = "a-very-secret-token"
MIB = 1 << 20


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    issue(folder, "member", issue(folder, "ca"))
    issue(folder, "stranger", issue(folder, "other-ca"))
    return folder


@contextlib.contextmanager
def tls_cluster(pki, *flags):
    flags = ("--tls-ca", pki / "ca.pem", "--tls-cert", pki / "member.pem", "--tls-key", pki / "member.key", *flags)
    with serving("coordinator", "--listen", "127.0.0.1:0", *flags) as coordinator:
        joining = ("worker", "--coordinator", coordinator.address, *flags)
        with serving(*joining) as first, serving(*joining) as second:
            yield coordinator.address, [first, second]


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_covers_every_link_and_refuses_the_wrong_certificates(pki, mutual):
    def identity(name, **more):
        return eg.TLS(ca=pki / "ca.pem", cert=pki / f"{name}.pem", key=pki / f"{name}.key", **more)

    good = identity("member", server_name="cluster.test") if mutual else eg.TLS(ca=pki / "ca.pem")
    with tls_cluster(pki, *["--tls-mutual"] * mutual) as (address, workers):
        for options, kind in (({}, "unix"), ({"transport": "tcp"}, "tls"), ({"route": "relay"}, "grpc")):
            with eg.connect(address, tls=good, **options) as context:
                context.wait_for_workers(2)
                sent = np.arange(3 * MIB + 1)
                moved = eg.asarray(sent, device=T0).to_device(T1)
                np.testing.assert_array_equal(moved, sent)
                assert moved.device._backend.link.lane.kind == kind
                if kind != "grpc":
                    assert [each["grpc_links"] for each in context.stats().values()] == [0, 0]
                else:
                    assert all(each["grpc_links"] for each in context.stats().values())
        bad = [None, eg.TLS(ca=pki / "other-ca.pem"), identity("member", server_name="elsewhere.test")]
        for tls in bad + [eg.TLS(ca=pki / "ca.pem"), identity("stranger")] * mutual:
            with pytest.raises(errors.UnavailableError):
                eg.connect({"worker": [workers[0].address]}, tls=tls, timeout=0.3)


@pytest.fixture(scope="module")
def guarded(pki):
    """The address of a worker that demands a token and a certificate."""
    flags = ("--tls-ca", pki / "ca.pem", "--tls-cert", pki / "member.pem", "--tls-key", pki / "member.key")
    with serving("worker", *flags, "--tls-mutual", env={"EAGERLY_TOKEN": TOKEN}) as worker:
        yield worker.address


def member(pki):
    return eg.TLS(ca=pki / "ca.pem", cert=pki / "member.pem", key=pki / "member.key")


def lane_answer(pki, address, identity, has_ticket, secure=True):
    """What the lane's port says to a greeting. The ticket is one that a rightful caller was given."""
    request = OpenLinkRequest(target=Endpoint(task="peer"), link=random_id(), epoch=1, source_task="peer")
    with Stub(WORKER_SERVICE, address, Security(TOKEN, member(pki))) as stub:
        offer = stub.call("OpenLink", request, 10)
    context = ssl.create_default_context(cafile=pki / "ca.pem")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if identity:
        context.load_cert_chain(pki / f"{identity}.pem", pki / f"{identity}.key")
    greeting = Frame(ticket=offer.ticket if has_ticket else bytes(16)).SerializeToString()
    with (
        socket.create_connection(("127.0.0.1", offer.tcp_port), 10) as plain,
        contextlib.suppress(ssl.SSLError, ConnectionError),
        context.wrap_socket(plain, server_hostname="127.0.0.1") if secure else plain as connection,
    ):
        connection.sendall(LENGTH.pack(len(greeting)) + greeting)
        return connection.recv(100)
    return b""


def test_a_tls_lane_needs_both_a_ticket_and_the_right_certificate(pki, guarded):
    accepted = LENGTH.pack(0)
    assert lane_answer(pki, guarded, "member", True) == accepted
    for identity, has_ticket in (("member", False), ("stranger", True), (None, True)):
        assert lane_answer(pki, guarded, identity, has_ticket) == b""
    assert lane_answer(pki, guarded, "member", True, secure=False)[:1] in (b"", b"\x15"), "nothing, or a TLS alert"


def test_a_tls_lane_resumes_after_cuts_while_threads_share_it(pki, guarded):
    with eg.connect({"worker": [guarded]}, token=TOKEN, tls=member(pki), transport="tcp"):
        total = eg.Variable(np.zeros(MIB // 8), device=T0)
        link = total.device._backend.link

        def work(cuts):
            for step in range(40):
                total.assign_add(np.ones(MIB // 8))
                if cuts and step % 4 == 0 and (lane := link.lane) is not None:
                    lane.close()
                assert np.ptp(total.numpy()) == 0

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, [True, False, False]))
        assert (total.numpy() == 120).all()
        assert eventually(lambda: link.lane).kind == "tls"


def test_without_a_ca_the_systems_roots_are_trusted(pki, guarded, monkeypatch):
    own = eg.TLS(cert=pki / "member.pem", key=pki / "member.key")
    monkeypatch.setenv("SSL_CERT_FILE", str(pki / "other-ca.pem"))
    with pytest.raises(errors.UnavailableError):
        eg.connect({"worker": [guarded]}, token=TOKEN, tls=own, timeout=0.3)
    monkeypatch.setenv("SSL_CERT_FILE", str(pki / "ca.pem"))
    with eg.connect({"worker": [guarded]}, token=TOKEN, tls=own, transport="tcp"):
        one = eg.ones(1, device=T0)
        assert (one.item(), one.device._backend.link.lane.kind) == (1, "tls")


def test_unusable_tls_files_are_named(pki):
    with pytest.raises(errors.InvalidArgumentError, match=r"missing\.pem"):
        eg.TLS(ca=pki / "missing.pem")
    with pytest.raises(errors.InvalidArgumentError, match=r"member.pem.*stranger.key"):
        eg.TLS(ca=pki / "ca.pem", cert=pki / "member.pem", key=pki / "stranger.key")


@pytest.mark.parametrize("command", ["worker", "coordinator"])
def test_a_missing_or_wrong_token_fails_at_once_and_no_token_is_shown(command, tmp_path):
    with (
        open(tmp_path / "log", "w") as log,
        serving(command, "--listen", "127.0.0.1:0", env={"EAGERLY_TOKEN": TOKEN}, stderr=log) as server,
    ):
        target = server.address if command == "coordinator" else {"worker": [server.address]}
        shown = []
        for token in (None, TOKEN + "x"):
            start = time.monotonic()
            with pytest.raises(errors.UnauthenticatedError, match="token") as caught:
                eg.connect(target, token=token, timeout=40)
            assert time.monotonic() - start < 5
            shown.append(str(caught.value))
        with eg.connect(target, token=TOKEN) as context:
            shown += [repr(context), *psutil.Process(server.pid).cmdline()]
    assert TOKEN not in "".join(shown) + (tmp_path / "log").read_text()


def test_a_local_cluster_has_a_token_that_is_not_in_the_process_list(cluster):
    assert cluster.token not in subprocess.check_output(
        ["cat", *(f"/proc/{pid}/cmdline" for pid in cluster.pids.values())], text=True
    )
    with pytest.raises(errors.UnauthenticatedError):
        eg.connect(cluster.server_def)


def test_the_token_may_come_from_a_file_as_an_editor_saves_it(cluster, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(cluster.token + "\r\n", "utf-8-sig")
    monkeypatch.setenv("EAGERLY_TOKEN_FILE", os.fspath(tmp_path / "token"))
    with eg.connect(cluster.server_def):
        assert eg.ones(1, device=T0).item() == 1


def test_a_client_that_is_a_task_keeps_its_rights_to_itself(tmp_path):
    np.save(tmp_path / "mine.npy", np.ones(1))
    jobs = {"worker": [f"127.0.0.1:{free_port()}"]}
    with eg.connect(jobs, token=TOKEN, job="worker", task=0):
        assert eg.io.load(tmp_path / "mine.npy", device=T0).item() == 1
        with eg.connect(jobs, token=TOKEN) as other:
            for use in (lambda: eg.io.load(tmp_path / "mine.npy", device=T0), lambda: other.upload_module(PLUGINS)):
                with pytest.raises(errors.PermissionDeniedError):
                    use()


@pytest.fixture(scope="module")
def limited():
    """Workers whose disks are full, so that they cannot make room by spilling."""
    with eg.LocalCluster(2, memory_limit=200 * MIB) as cluster:
        for pid in cluster.pids.values():
            psutil.Process(pid).rlimit(psutil.RLIMIT_FSIZE, (0, 0))
        yield cluster


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_the_memory_limit_refuses_what_would_pass_it_and_dropping_tensors_makes_room(limited, transport):
    with eg.connect(limited, transport=transport):
        kept = eg.ones(80 * MIB, dtype=eg.uint8, device=T0)
        for make in (
            lambda: eg.ones(1 << 40, device=T0),
            lambda: kept + kept,
            lambda: eg.random.normal((40 * MIB,), device=T0),
            lambda: eg.asarray(np.zeros(100 * MIB, np.uint8), device=T0),
            lambda: eg.ones(100 * MIB, dtype=eg.uint8, device=T1).to_device(T0),
        ):
            with pytest.raises(errors.ResourceExhaustedError, match="memory-limit"):
                make()[0].item()
        assert kept[-1].item() == 1
        kept = None
        assert eg.ones(100 * MIB, dtype=eg.uint8, device=T0)[0].item() == 1


def test_the_buffers_of_past_transfers_do_not_use_up_the_memory_limit():
    with eg.LocalCluster(2, memory_limit=200 * MIB) as cluster:
        for _ in range(12):
            with eg.connect(cluster, transport="grpc"):
                assert eg.asarray(np.ones(40 * MIB, np.uint8), device=T0)[-1].item() == 1
                assert eg.ones(40 * MIB, dtype=eg.uint8, device=T1).to_device(T0)[-1].item() == 1
        with eg.connect(cluster):
            assert eg.ones(110 * MIB, dtype=eg.uint8, device=T0)[0].item() == 1


@pytest.mark.parametrize("home", [T1, LOCAL])
def test_an_implicit_copy_that_found_no_room_is_tried_again(limited, home):
    with eg.connect(limited):
        hog, x = eg.ones(80 * MIB, dtype=eg.uint8, device=T0), eg.ones(80 * MIB, dtype=eg.uint8, device=home)
        assert hog[0].item() == 1
        with eg.device(T0):
            with pytest.raises(errors.ResourceExhaustedError):
                eg.max(x).item()
            del hog
            assert eg.max(x).item() == 1


def test_many_small_tensors_reach_the_memory_limit_too(limited):
    with eg.connect(limited) as context:
        one = eg.ones(200_000, dtype=eg.uint8, device=T0)
        many = [one + one for _ in range(3000)]
        with pytest.raises(errors.ResourceExhaustedError):
            context.sync()
        assert psutil.Process(limited.pids[TASKS[0]]).memory_info().rss < 220 * MIB
        del many
        assert (one + one)[0].item() == 2


def test_a_tensor_larger_than_the_machine_is_refused_with_no_limit_set(any_ctx):
    with pytest.raises(errors.ResourceExhaustedError):
        eg.ones(1 << 45, device=T0).numpy()


def test_too_many_axes_are_refused(ctx):
    with pytest.raises(errors.InvalidArgumentError, match="32"):
        eg.ones((1,) * 33, device=T0)
    with pytest.raises(errors.InvalidArgumentError, match="32"):
        eg.asarray(np.ones((1,) * 33), device=T0).numpy()


def test_a_client_that_is_stuck_with_a_full_queue_does_not_hold_up_another(cluster, gate):
    with eg.connect(cluster) as stuck:
        blocked = gate.closed(stuck, T0)
        queued = [blocked + k for k in range(500)]
        with eg.connect(cluster):
            assert eg.ones(1, device=T1).to_device(T0).item() == 1
        gate.open()
        assert queued[-1].item() == 500
