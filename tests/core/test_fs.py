# ruff: noqa: F811  (fixtures are imported, then named as arguments)
import contextlib
import errno
import functools
import gzip
import http.server
import io
import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from fsspec import AbstractFileSystem
from fsspec.implementations.http import HTTPFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import eagerly as eg
from eagerly import errors, fs
from eagerly_core.fs import stores
from object_stores import gcs_bucket, gcs_server, s3_bucket, s3_server  # noqa: F401

CLOUD_SETTINGS = ("AWS_", "BOTO_", "CLOUDSDK_", "FSSPEC_", "GOOGLE_", "STORAGE_EMULATOR")
numbers = itertools.count()


@pytest.fixture(params=["local", "memory", "gs", "s3"])
def root(request, tmp_path):
    if request.param == "memory":
        fs.make_directory(path := f"memory://root-{next(numbers)}")
        return path
    fixture = {"local": "tmp_path", "gs": "gcs_bucket", "s3": "s3_bucket"}[request.param]
    return str(request.getfixturevalue(fixture))


@pytest.fixture(params=["gcs_bucket", "s3_bucket"])
def bucket(request):
    return request.getfixturevalue(request.param)


def test_reads_past_the_end_give_what_there_is_and_out_of_range(root):
    fs.write_bytes(f"{root}/digits", b"0123456789")
    with fs.open(f"{root}/digits") as file:
        assert file.read_at(2, 3) == b"234"
        for offset, size, there in [(8, 5, b"89"), (20, 5, b""), (9, 1 << 60, b"9")]:
            with pytest.raises(errors.OutOfRangeError, match="10 bytes") as caught:
                file.read_at(offset, size)
            assert caught.value.data == there
        file.seek(20)
        assert file.read(5) == b""


def test_large_arrays_stream_out_and_are_read_into_place(root):
    data = np.arange(5_000_000, dtype=np.int32).view(eg.bfloat16)
    with fs.create(f"{root}/large") as file:
        file.write(b"abc")
        file.write(data)
    back = np.empty_like(data)
    with fs.open(f"{root}/large") as file:
        file.read_into(3, back)
    assert back.tobytes() == data.tobytes()


def test_wrong_kinds_of_path_have_their_codes(root):
    fs.make_directories(f"{root}/directory")
    fs.write_bytes(f"{root}/directory/file", b"x")
    for call in (fs.open, fs.stat, fs.delete, fs.list_directory, fs.delete_directory):
        with pytest.raises(errors.NotFoundError, match="absent"):
            call(f"{root}/absent")
    for call in (fs.open, fs.create, fs.delete, fs.delete_directory):
        with pytest.raises(errors.FailedPreconditionError, match="directory"):
            call(f"{root}/directory")
    with pytest.raises(errors.FailedPreconditionError, match="is a file"):
        fs.list_directory(f"{root}/directory/file")
    with fs.create(f"{root}/closed") as file:
        pass
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        file.write(b"late")
    assert fs.stat(f"{root}/closed").size == 0


def test_a_missing_parent_is_not_found(tmp_path):
    for call in (fs.create, fs.make_directory, lambda path: fs.write_bytes(path, b"")):
        with pytest.raises(errors.NotFoundError):
            call(tmp_path / "absent" / "name")


def test_copy_needs_overwrite_and_replace_does_not(root):
    a, b = f"{root}/a [1].bin", f"{root}/b [2] #?.bin"
    fs.write_bytes(a, b"new")
    fs.write_bytes(b, b"old")
    with pytest.raises(errors.AlreadyExistsError, match="overwrite=True"):
        fs.copy(a, b)
    assert fs.read_bytes(b) == b"old"
    fs.replace(a, b)
    assert (fs.read_bytes(b), fs.exists(a)) == (b"new", False)
    fs.write_bytes(a, b"two")
    fs.copy(a, b, overwrite=True)
    assert (fs.read_bytes(a), fs.read_bytes(b)) == (b"two", b"two")


def test_directories_are_made_once_and_list_their_direct_children(root):
    fs.make_directory(f"{root}/empty")
    with pytest.raises(errors.AlreadyExistsError):
        fs.make_directory(f"{root}/empty")
    fs.make_directories(f"{root}/a/b")
    fs.write_bytes(f"{root}/a/b/deep", b"")
    fs.write_bytes(f"{root}/a/near", b"")
    assert fs.list_directory(root) == ["a", "empty"]
    assert fs.list_directory(f"{root}/a/") == ["b", "near"]
    assert fs.list_directory(f"{root}/empty") == []
    fs.delete_directory(f"{root}/empty")
    assert not fs.exists(f"{root}/empty")


def test_glob_takes_brackets_as_characters(root):
    fs.make_directories(f"{root}/run [1]/deep")
    for name in ("x1.npy", "x[1].npy", ".hidden.npy", "deep/x2.npy", "y.csv"):
        fs.write_bytes(f"{root}/run [1]/{name}", b"")
    found = lambda pattern: [path.removeprefix(f"{root}/run [1]/") for path in fs.glob(f"{root}/{pattern}")]  # noqa: E731
    assert found("run [1]/*.npy") == ["x1.npy", "x[1].npy"]
    assert found("*/x[1]*") == found("run [1]/x[1].npy") == ["x[1].npy"]
    assert found("**/x?.npy") == ["deep/x2.npy", "x1.npy"]
    assert found("absent/*") == []


def test_glob_ends_at_a_link_to_a_directory_above(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "a.npy").touch()
    assert fs.glob(tmp_path / "**/*.npy") == [str(tmp_path / "a.npy")]


def test_writes_appear_on_flush_and_append_extends_or_creates(root):
    path = f"{root}/log"
    with fs.create(path, append=True) as file:
        file.write(b"one")
        file.flush()
        assert fs.read_bytes(path) == b"one"
        file.write(b" two")
    with fs.create(path, append=True) as file:
        file.write(b" three")
    assert fs.read_bytes(path) == b"one two three"


def test_an_atomic_write_that_fails_leaves_the_old_file_alone(root):
    fs.write_bytes(f"{root}/file", b"old")
    with pytest.raises(KeyError), fs.create(f"{root}/file", atomic=True) as file:
        file.write(b"new")
        file.sync()
        raise KeyError
    assert (fs.read_bytes(f"{root}/file"), fs.list_directory(root)) == (b"old", ["file"])


def test_a_full_disk_is_resource_exhausted_and_loses_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fs.write_bytes(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(errors.ResourceExhaustedError, match=r"file: No space"):
        fs.write_bytes(tmp_path / "file", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]


def test_a_named_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for call in (fs.open, fs.create):
        with pytest.raises(errors.FailedPreconditionError):
            call(tmp_path / "pipe")


def test_a_file_that_changes_under_a_reader_is_noticed(root):
    fs.write_bytes(f"{root}/file", b"old")
    with fs.open(f"{root}/file") as reader:
        reader.check_unchanged()
        with fs.create(f"{root}/file") as writer:
            writer.write(b"newer")
        with pytest.raises(errors.AbortedError, match="changed"):
            reader.check_unchanged()


class ReadOnly(fs.FileSystem):
    supports = ("read",)

    def stat(self, path):
        return fs.Stat(len(path))

    def read(self, path, offset, size):
        return path.encode()[offset : offset + size]


def test_paths_go_to_the_file_system_of_their_scheme(tmp_path):
    fs.write_bytes(f"file://{tmp_path}/a", b"x")
    fs.replace(tmp_path / "a", tmp_path / "a::b")
    assert (tmp_path / "a::b").read_bytes() == b"x"
    with pytest.raises(errors.UnimplementedError, match=r"nowhere://.*memory"):
        fs.open("nowhere://a")
    fs.register("echo", ReadOnly())
    assert fs.read_bytes("ECHO://name") == b"echo://name"
    for call in (fs.create, fs.delete, fs.list_directory):
        with pytest.raises(errors.UnimplementedError, match="supports only read"):
            call("echo://name")


def test_a_write_only_plugin_and_one_of_fsspec_are_valid():
    received = {}

    class Sink(fs.FileSystem):
        supports = ("write",)

        def upload(self, local_path, path):
            received[path] = fs.read_bytes(local_path)

    fs.register("sink", Sink())
    fs.write_bytes("sink://a", b"content")
    assert received == {"sink://a": b"content"}
    fs.register("scratch", MemoryFileSystem())
    fs.write_bytes("scratch://own/a", b"content")
    assert MemoryFileSystem().cat_file("/own/a") == b"content"


def test_bad_registrations_are_refused_and_block_no_other():
    class Boastful(ReadOnly):
        supports = ("read", "write", "delete")

    with pytest.raises(errors.FailedPreconditionError, match="delete, upload"):
        fs.register("second-try", Boastful())
    for scheme in ("file", "gs", "MEMORY"):
        with pytest.raises(errors.AlreadyExistsError):
            fs.register(scheme, ReadOnly())
    for scheme, system in [("null", None), (None, ReadOnly()), ("a://", ReadOnly())]:
        with pytest.raises(errors.InvalidArgumentError):
            fs.register(scheme, system)
    fs.register("second-try", ReadOnly())
    assert "second-try" in fs.schemes()


def test_a_url_needs_a_bucket_and_an_object_name(bucket):
    for path in (bucket, bucket + "/", bucket[:5]):
        for call in (fs.open, fs.create, fs.delete):
            with pytest.raises(errors.InvalidArgumentError, match="bucket"):
                call(path)
    assert fs.is_directory(bucket)
    assert not fs.exists(bucket + "-absent")


def test_a_prefix_of_names_is_a_directory(bucket):
    fs.write_bytes(f"{bucket}/a/b/c", b"")
    assert fs.is_directory(f"{bucket}/a")
    assert fs.list_directory(f"{bucket}/a") == ["b"]


def test_a_failed_upload_can_be_retried(gcs_server, gcs_bucket):
    file = fs.create(f"{gcs_bucket}/file")
    file.write(b"content")
    assert not fs.exists(f"{gcs_bucket}/file")
    gcs_server.fail(f"/upload/storage/v1/b/{gcs_bucket[5:]}/", 403, times=1)
    with pytest.raises(errors.PermissionDeniedError):
        file.close()
    file.close()
    assert fs.read_bytes(f"{gcs_bucket}/file") == b"content"


def test_small_reads_share_one_request_and_may_go_backward(gcs_server, gcs_bucket):
    content = np.random.default_rng(0).bytes(5000)
    fs.write_bytes(f"{gcs_bucket}/file", content)
    gcs_server.downloads()
    with fs.open(f"{gcs_bucket}/file") as file:
        assert b"".join(file.read(100) for _ in range(50)) == content
        file.seek(7)
        assert file.read(9) == content[7:16]
    assert fs.read_bytes(f"{gcs_bucket}/file") == content
    assert gcs_server.downloads() == ["bytes=0-4999"]


@pytest.mark.parametrize(("status", "body"), [(206, "012"), (206, ""), (416, "")])
def test_data_that_ends_before_the_known_size_is_data_loss(gcs_server, gcs_bucket, status, body):
    fs.write_bytes(f"{gcs_bucket}/file", b"0123456789")
    gcs_server.fail(f"/download/storage/v1/b/{gcs_bucket[5:]}/", status, times=1, body=body)
    with pytest.raises(errors.DataLossError, match="10 bytes"):
        fs.read_bytes(f"{gcs_bucket}/file")
    assert fs.read_bytes(f"{gcs_bucket}/file") == b"0123456789"


def test_refusal_absence_and_outage_are_told_apart(gcs_server, gcs_bucket):
    with pytest.raises(errors.NotFoundError):
        fs.open(f"{gcs_bucket}/file")
    fs.write_bytes(f"{gcs_bucket}/file", b"x")
    gcs_server.fail(f"/download/storage/v1/b/{gcs_bucket[5:]}/", 503, times=1)
    assert fs.read_bytes(f"{gcs_bucket}/file") == b"x"
    gcs_server.fail("/b/private/", 403)
    with pytest.raises(errors.PermissionDeniedError, match="GOOGLE_APPLICATION_CREDENTIALS"):
        fs.open("gs://private/file")
    gcs_server.fail("/b/down/", 503)
    fs.configure("gs", token="anon", endpoint_url=gcs_server.endpoint, timeout=0.5)
    try:
        with pytest.raises(errors.UnavailableError):
            fs.open("gs://down/file")
    finally:
        fs.configure("gs", token="anon", endpoint_url=gcs_server.endpoint)


def test_a_private_s3_object_is_permission_denied(s3_server):
    s3_server.request("PUT", "/private-bucket")
    s3_server.request("PUT", "/private-bucket/file", "secret")
    with pytest.raises(errors.PermissionDeniedError, match="AWS_PROFILE"):
        fs.open("s3://private-bucket/file")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(errors.UnimplementedError, match=r"s3fs.*\[s3\] extra"):
        fs.configure("s3")


def test_with_no_credentials_at_hand_stores_are_used_anonymously(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(CLOUD_SETTINGS):
            monkeypatch.delenv(name)
    for name, value in {"HOME": str(tmp_path), "NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(name, value)
    assert (stores._google_credentials(), stores._has_aws_credentials()) == ("anon", False)
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "unused")
    assert (stores._google_credentials(), stores._has_aws_credentials()) == ("google_default", True)


def test_a_public_object_is_read_without_the_right_to_list_its_bucket(gcs_server, gcs_bucket):
    fs.write_bytes(f"{gcs_bucket}/deep/file", b"public")
    gcs_server.fail(f"/b/{gcs_bucket[5:]}/o?", 403)
    assert fs.read_bytes(f"{gcs_bucket}/deep/file") == b"public"
    with pytest.raises(errors.PermissionDeniedError):
        fs.list_directory(f"{gcs_bucket}/deep")


def test_a_new_process_needs_only_the_endpoints_to_read_public_buckets(
    gcs_server, gcs_bucket, s3_server, s3_bucket, tmp_path
):
    paths = [f"{gcs_bucket}/file", f"{s3_bucket}/file"]
    for path in paths:
        fs.write_bytes(path, b"public")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(CLOUD_SETTINGS)}
    environment.update(STORAGE_EMULATOR_HOST=gcs_server.endpoint, AWS_ENDPOINT_URL=s3_server.endpoint)
    environment.update(HOME=str(tmp_path), AWS_EC2_METADATA_DISABLED="true")
    script = f"import eagerly as eg; print([eg.fs.read_bytes(path) for path in {paths}])"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"[b'public', b'public']\n"


def test_an_empty_first_page_of_a_listing_hides_no_folder(s3_bucket):
    fs.write_bytes(f"{s3_bucket}/sparse/deep/a.npy", b"")
    assert fs.is_directory(f"{s3_bucket}/sparse")
    assert fs.glob(f"{s3_bucket}/sparse/*/*.npy") == [f"{s3_bucket}/sparse/deep/a.npy"]
    assert not fs.exists(f"{s3_bucket}/sparse/absent")


@pytest.mark.parametrize("new", [b"a longer content", b"new", b"-"])
def test_a_reader_never_gives_part_of_a_later_version(bucket, new):
    fs.write_bytes(f"{bucket}/file", b"old")
    with fs.open(f"{bucket}/file") as reader:
        fs.write_bytes(f"{bucket}/file", new)
        with pytest.raises(errors.AbortedError, match="changed"):
            reader.read()


def test_read_bytes_gives_the_whole_of_an_object_that_is_replaced_meanwhile():
    class Replaced(MemoryFileSystem):
        def cat_file(self, path, *arguments, **options):
            if self.size(path) == 3:
                self.pipe_file(path, b"a longer content")
            return super().cat_file(path, *arguments, **options)

    fs.register("replaced", Replaced())
    fs.write_bytes("replaced://replaced/file", b"old")
    assert fs.read_bytes("replaced://replaced/file") == b"a longer content"


class FailsPartWay:
    """Writes in place, and fails half way through the upload that `uploads_left` counts down to."""

    cachable = False
    uploads_left = -1

    def put_file(self, local_path, path, **options):
        self.uploads_left -= 1
        content = fs.read_bytes(local_path)
        self.pipe_file(path, content if self.uploads_left else content[: len(content) // 2])
        if not self.uploads_left:
            raise ConnectionResetError


class WithRename(FailsPartWay, LocalFileSystem):
    pass


class WithRenameToNewNames(WithRename):
    def mv(self, source, target):
        if not self.exists(target):
            super().mv(source, target)


class WithCopy(FailsPartWay, MemoryFileSystem):
    pass


@pytest.mark.parametrize("kind", [WithRename, WithRenameToNewNames, WithCopy])
def test_a_save_that_fails_part_way_on_a_registered_file_system_keeps_the_previous(tmp_path, kind):
    fs.register(scheme := f"partial{next(numbers)}", system := kind())
    fs.make_directories(root := f"{scheme}://{tmp_path}/[1]")
    fs.write_bytes(f"{root}/file", b"old")
    system.uploads_left = 1
    with pytest.raises(errors.UnavailableError):
        fs.write_bytes(f"{root}/file", b"a new content")
    assert (fs.read_bytes(f"{root}/file"), fs.list_directory(root)) == (b"old", ["file"])

    manager = eg.checkpoint.Manager(root, keep=1)
    for failing in itertools.count(1):
        system.uploads_left = -1
        manager.save(1, {"a": 1, "b": 1})
        system.uploads_left = failing
        with contextlib.suppress(errors.UnavailableError):
            manager.save(1, {"a": 2, "b": 2})
        assert dict(eg.checkpoint.load(root)) in ({"a": 1, "b": 1}, {"a": 2, "b": 2})
        if system.uploads_left > 0:
            break
    assert eg.checkpoint.load(root)["a"] == 2


def test_a_file_system_that_could_only_overwrite_in_place_refuses_to():
    class Bare(MemoryFileSystem):
        cp_file = AbstractFileSystem.cp_file

    fs.register("bare", Bare())
    fs.write_bytes("bare://bare/file", b"old")
    with pytest.raises(errors.UnimplementedError, match="neither mv nor cp_file"):
        fs.write_bytes("bare://bare/file", b"new")
    assert (fs.read_bytes("bare://bare/file"), fs.list_directory("bare://bare")) == (b"old", ["file"])


def test_files_are_saved_and_loaded_with_only_the_rights_to_get_and_put(s3_server):
    s3_server.request("PUT", "/unlisted-data")
    for values in ([1, 2], [3]):
        eg.io.save("s3://unlisted-data/deep/a.npy", np.array(values))
        assert np.load(io.BytesIO(s3_server.request("GET", "/unlisted-data/deep/a.npy"))).tolist() == values
        assert eg.io.load("s3://unlisted-data/deep/a.npy").numpy().tolist() == values
    # A refusal is not taken for absence where that could destroy a file.
    for call in (fs.exists, functools.partial(fs.create, append=True)):
        with pytest.raises(errors.PermissionDeniedError, match="missing"):
            call("s3://unlisted-data/absent")


def test_absence_and_refusal_are_told_apart_where_only_a_prefix_may_be_listed(s3_server):
    s3_server.request("PUT", "/team-files")
    root = "s3://team-files/home/team"
    assert not fs.exists(root)
    fs.make_directories(f"{root}/a")
    fs.write_bytes(f"{root}/secret", b"x")
    fs.write_bytes(f"{root}/file", b"x")
    assert (fs.list_directory(root), fs.exists(f"{root}/fil")) == (["a", "file", "secret"], False)
    with fs.open(f"{root}/file") as reader:
        fs.replace(f"{root}/file", f"{root}/moved")
        with pytest.raises(errors.NotFoundError):
            reader.read()
    for path in (f"{root}/secret", "s3://team-files/home/other/file"):
        with pytest.raises(errors.PermissionDeniedError):
            fs.exists(path)


def test_a_delete_whose_answer_is_lost_has_succeeded(gcs_server, gcs_bucket):
    fs.write_bytes(f"{gcs_bucket}/a", b"x")
    gcs_server.fail(f"DELETE /storage/v1/b/{gcs_bucket[5:]}/o/a", 503, times=1)
    gcs_server.fail(f"DELETE /storage/v1/b/{gcs_bucket[5:]}/o/b", 503, times=1)
    fs.replace(f"{gcs_bucket}/a", f"{gcs_bucket}/b")
    fs.copy(f"{gcs_bucket}/b", f"{gcs_bucket}/c")
    fs.delete(f"{gcs_bucket}/b")
    assert fs.list_directory(gcs_bucket) == ["c"]


def test_an_object_that_is_stored_compressed_is_read_as_its_content(gcs_server, gcs_bucket):
    numbers = np.arange(1_000_000).reshape(-1, 2)
    np.save(content := io.BytesIO(), numbers)
    fs.write_bytes(path := f"{gcs_bucket}/a.npy", gzip.compress(content.getvalue(), 1))
    gcs_server.request("PATCH", f"/storage/v1/b/{gcs_bucket[5:]}/o/a.npy", {"contentEncoding": "gzip"})
    assert fs.read_bytes(path) == content.getvalue()
    np.testing.assert_array_equal(eg.io.load(path, rows=(400_000, 400_002)).numpy(), numbers[400_000:400_002])


def test_a_download_that_falls_silent_is_tried_again(gcs_server, gcs_bucket, monkeypatch):
    fs.write_bytes(f"{gcs_bucket}/file", b"content")
    gcs_server.fail(f"/download/storage/v1/b/{gcs_bucket[5:]}/", 0, times=1)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(stores, "_SILENCE", 0.5)
            fs.configure("gs", token="anon", endpoint_url=gcs_server.endpoint)
        assert fs.read_bytes(f"{gcs_bucket}/file") == b"content"
    finally:
        fs.configure("gs", token="anon", endpoint_url=gcs_server.endpoint)


FORKING = """
import multiprocessing, sys
import eagerly as eg

a, b = sys.argv[1:]
eg.fs.write_bytes(a, b"content")
eg.fs.read_bytes(a)
child = multiprocessing.get_context("fork").Process(target=eg.fs.copy, args=(a, b), daemon=True)
child.start()
child.join(20)
print(eg.fs.read_bytes(b))
"""


def test_a_store_works_on_both_sides_of_a_fork(bucket):
    assert subprocess.check_output([sys.executable, "-c", FORKING, f"{bucket}/a", f"{bucket}/b"]) == b"b'content'\n"


@pytest.mark.parametrize("scheme", ["disk", "local"])
def test_a_registered_file_system_gets_absolute_paths(tmp_path, scheme):
    fs.register(scheme, LocalFileSystem())
    (tmp_path / "a").write_bytes(b"content")
    fs.make_directories(f"{scheme}://{tmp_path}/deep/er")
    fs.copy(f"{scheme}://{tmp_path}/a", f"{scheme}://{tmp_path}/deep/er/b")
    assert (tmp_path / "deep/er/b").read_bytes() == b"content"
    assert fs.glob(f"{scheme}://{tmp_path}/**/b") == [f"{scheme}://{tmp_path}/deep/er/b"]


def test_files_are_read_from_a_web_server_that_gives_no_ranges_and_perhaps_no_size(tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if name != "Content-Length" or "unsized" not in self.path:
                super().send_header(name, value)

    fs.register("http", HTTPFileSystem())
    numbers = np.arange(1000).reshape(-1, 2)
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            for name in ("sized.npy", "unsized.npy"):
                url = f"http://127.0.0.1:{server.server_port}/{name}"
                assert not fs.exists(url)
                np.save(tmp_path / name, numbers)
                np.testing.assert_array_equal(eg.io.load(url, rows=(7, 9)).numpy(), numbers[7:9])
        finally:
            server.shutdown()
