"""Local servers for gs:// and s3://. A test module imports the fixtures that it uses:

    from object_stores import gcs_bucket, gcs_server  # noqa: F401

While a server's fixture lasts, this process and the workers that it starts use that server, anonymously.
"""

import contextlib
import functools
import gzip
import http.server
import itertools
import json
import subprocess
import sys
import threading
import urllib.parse
import urllib.request

import pytest

_bucket_numbers = itertools.count()
_EMPTY_PAGE = (
    b"<ListBucketResult><KeyCount>0</KeyCount><IsTruncated>true</IsTruncated>"
    b"<NextContinuationToken>start</NextContinuationToken></ListBucketResult>"
)


class Server:
    def __init__(self, endpoint):
        self.endpoint = endpoint

    def request(self, method, path, body=None):
        data = json.dumps(body).encode() if body is not None else b""
        request = urllib.request.Request(
            self.endpoint + path, data, {"Content-Type": "application/json"}, method=method
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20) as response:
            return response.read()

    def fail(self, containing, status, times=1000, body=""):
        """gs:// only: answers so to the next requests whose path contains this. A status of 0 is no answer.

        A request to delete is carried out all the same, as when only its answer is lost.
        """
        self.request("POST", "/control", {"containing": containing, "status": status, "times": times, "body": body})

    def downloads(self):
        """gs:// only: the range of each download since the last call."""
        return json.loads(self.request("POST", "/control", {}))


@contextlib.contextmanager
def _serving(scheme, settings):
    import eagerly as eg
    from eagerly_core.fs import schemes

    command = [sys.executable, __file__, scheme]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            settings = {**settings, "endpoint_url": f"http://127.0.0.1:{int(process.stdout.readline())}"}
            with pytest.MonkeyPatch.context() as patch:
                for name in ("NO_GCE_CHECK", "GCSFS_NO_TELEMETRY", "AWS_EC2_METADATA_DISABLED"):
                    patch.setenv(name, "true")
                patch.setenv(f"FSSPEC_{scheme.upper()}", json.dumps(settings))
                eg.fs.configure(scheme, **settings)
                yield Server(settings["endpoint_url"])
                # The setting stays, so that a stray path meets this closed port and not the real service.
                schemes.find(scheme).cache.flush()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def gcs_server():
    with _serving("gs", {"token": "anon"}) as server:
        yield server


@pytest.fixture(scope="module")
def s3_server():
    with _serving("s3", {"anon": True}) as server:
        yield server


@pytest.fixture
def gcs_bucket(gcs_server):
    """The URL of a new, empty bucket."""
    name = f"bucket-{next(_bucket_numbers)}"
    gcs_server.request("POST", "/storage/v1/b", {"name": name})
    return f"gs://{name}"


@pytest.fixture
def s3_bucket(s3_server):
    """The URL of a new, empty bucket that anyone may read and write."""
    name = f"bucket-{next(_bucket_numbers)}"
    s3_server.request("PUT", f"/{name}")
    return f"s3://{name}"


def _gcs():
    """gcp-storage-emulator, with scripted faults, and three things of the real service that it lacks."""
    from gcp_storage_emulator import server
    from gcp_storage_emulator.storage import Storage

    # A directory's marker is an object whose name ends in a slash.
    server.HANDLERS = tuple((route.replace(".*[^/]+", ".+"), methods) for route, methods in server.HANDLERS)
    faults, downloads, compressed, storage = [], [], set(), Storage(use_memory_fs=True)

    class Handler(server.RequestHandler):
        def answer(self, status, body):
            if not status:
                self.rfile.read()  # Until the client gives up.
                return
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def named_object(self):
            bucket, _, name = urllib.parse.urlsplit(self.path).path.partition("/b/")[2].partition("/o/")
            return bucket, urllib.parse.unquote(name)

        def send_compressed(self):
            """The whole object, whatever range was asked for, and unpacked unless the client takes gzip."""
            content = storage.get_file(*self.named_object())
            takes_gzip = "gzip" in self.headers.get("Accept-Encoding", "")
            self.send_response(200)
            if takes_gzip:
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            self.wfile.write(content if takes_gzip else gzip.decompress(content))

        def body(self):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))

        def failed(self):
            for fault in faults:
                if fault["times"] and fault["containing"] in f"{self.command} {self.path}":
                    fault["times"] -= 1
                    self.body()
                    self.answer(fault["status"], fault["body"])
                    return True
            return False

        def do_GET(self):
            if "alt=media" in self.path:
                downloads.append(self.headers.get("Range"))
            if self.failed():
                return
            if "alt=media" in self.path and self.named_object() in compressed:
                self.send_compressed()
            else:
                super().do_GET()

        def do_DELETE(self):
            if any(fault["times"] and fault["containing"] in f"DELETE {self.path}" for fault in faults):
                storage.delete_file(*self.named_object())
            if not self.failed():
                super().do_DELETE()

        def do_PATCH(self):
            storage.get_file_obj(*self.named_object()).update(changes := json.loads(self.body()))
            if changes.get("contentEncoding") == "gzip":
                compressed.add(self.named_object())
            self.answer(200, "{}")

        def do_POST(self):
            if self.path == "/control":
                faults.extend(filter(None, [json.loads(self.body())]))
                self.answer(200, json.dumps(downloads))
                downloads.clear()
            elif not self.failed():
                # The pieces of a large upload may come by POST as well as by PUT.
                super().do_PUT() if "upload_id=" in self.path else super().do_POST()

        def log_message(self, *arguments):
            pass

    return http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, storage))


def _s3():
    """moto's server, with every bucket open to everyone but those named private-*.

    A listing of names that start with "sparse" begins with an empty page, as S3's may after many deletions.
    In buckets named unlisted-*, objects may only be got and put. In those named team-*, everything is allowed, but
    only under home/team/, and names with "secret" cannot be read. Both answer 403 for a missing key, as S3 does.
    """
    import logging

    from moto.server import create_backend_app
    from werkzeug.serving import make_server
    from werkzeug.wrappers import Response

    app = create_backend_app("s3")

    def restricted(environ, start_response):
        bucket, _, key = environ["PATH_INFO"][1:].partition("/")
        method = environ["REQUEST_METHOD"]
        if not bucket.startswith(("unlisted-", "team-")) or (method == "PUT" and not key):
            return public(environ, start_response)
        if bucket.startswith("unlisted-"):
            allowed = key and method != "DELETE"
        else:
            name = key or urllib.parse.parse_qs(environ["QUERY_STRING"]).get("prefix", [""])[0]
            allowed = name.startswith("home/team/") and ("secret" not in key or method == "PUT")
        if allowed and (response := Response.from_app(public, environ, buffered=True)).status_code != 404:
            return response(environ, start_response)
        return Response("<Error><Code>AccessDenied</Code></Error>", 403)(environ, start_response)

    def public(environ, start_response):
        if not environ["PATH_INFO"].startswith("/private-") or environ["REQUEST_METHOD"] == "PUT":
            environ["HTTP_AUTHORIZATION"] = "AWS4-HMAC-SHA256 Credential=everyone/20200101/us-east-1/s3/aws4_request"
        query = urllib.parse.parse_qs(environ["QUERY_STRING"])
        if query.get("prefix", [""])[0].startswith("sparse") and "continuation-token" not in query:
            start_response("200 OK", [("Content-Type", "application/xml")])
            return [_EMPTY_PAGE]
        environ["QUERY_STRING"] = environ["QUERY_STRING"].replace("continuation-token=start", "")
        return app(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    return make_server("127.0.0.1", 0, restricted, threaded=True)


if __name__ == "__main__":
    listener = {"gs": _gcs, "s3": _s3}[sys.argv[1]]()
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    print(listener.server_address[1], flush=True)
    sys.stdin.read()  # Ends with the test process, however that ends.
