import contextlib
import json

import pytest
from google.protobuf import json_format, text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from eagerly.errors import InvalidArgumentError
from eagerly_core.server_def import ServerDef
from eagerly_protos.v1 import cluster_pb2

JOBS = {"ps": {0: "[::1]:2220"}, "worker": {0: "a.example:2222", 2: "b.example:2222"}}
MESSAGE = cluster_pb2.ServerDef(
    cluster={"job": [{"name": name, "tasks": tasks} for name, tasks in JOBS.items()]}, job_name="worker", task_index=2
)
TF_CONFIG = {"cluster": JOBS, "task": {"type": "worker", "index": "2", "trial": "7"}, "environment": "cloud"}
YAML = """\
# Le cluster de l'équipe
cluster:
  ps: ["[::1]:2220"]
  worker:
    0: a.example:2222
    2: b.example:2222   # 1 is being repaired
task: {type: worker, index: 2}
"""
TEXTS = {
    "tf_config": json.dumps(TF_CONFIG, indent=2),
    "python_dict": repr(TF_CONFIG),
    "trailing_comma": json.dumps(TF_CONFIG, indent="\t")[:-2] + ",\n}",
    "commented_json": "// two jobs\n" + json.dumps(TF_CONFIG),
    "yaml": YAML,
    "text_proto": "# job: {\n" + text_format.MessageToString(MESSAGE),
    "tensorflow_text_proto": text_format.MessageToString(MESSAGE) + "default_session_config { use_gpu: false }\n",
    "proto_json": json_format.MessageToJson(MESSAGE),
}


def described(server_def):
    return server_def.jobs, server_def.job, server_def.task


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_formats_in_every_encoding(tmp_path, text, line_end):
    text = text.replace("\n", line_end)
    assert described(ServerDef.parse(text)) == (JOBS, "worker", 2)
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]:
        (path := tmp_path / "cluster").write_bytes(text.encode(encoding))
        assert described(ServerDef.parse(path)) == described(ServerDef.parse(str(path))) == (JOBS, "worker", 2)


def test_messages_and_their_bytes(tmp_path):
    (path := tmp_path / "cluster.pb").write_bytes(MESSAGE.SerializeToString())
    for source in (MESSAGE, MESSAGE.SerializeToString(), path, ServerDef.parse(TF_CONFIG).to_proto()):
        assert described(ServerDef.parse(source)) == (JOBS, "worker", 2)
    for source in (MESSAGE.cluster, MESSAGE.cluster.SerializeToString(), str(MESSAGE.cluster)):
        assert described(ServerDef.parse(source)) == (JOBS, None, None)


def test_tasks_are_sorted_by_job_and_number():
    tasks = ServerDef.parse({"worker": {"10": "a:1", 9: " grpc://a:2 "}, "chief": "a:3", "ps": []}).tasks
    assert list(tasks.items()) == [
        ("/job:chief/replica:0/task:0", "a:3"),
        ("/job:worker/replica:0/task:9", "a:2"),
        ("/job:worker/replica:0/task:10", "a:1"),
    ]


def test_equality_ignores_the_spelling_and_the_value_cannot_be_changed():
    first, second = ServerDef.parse({"w": ["a:1"]}), ServerDef.parse("w:\n  0: a:1")
    first.jobs["w"][1] = "b:1"
    assert first == second and hash(first) == hash(second) and ServerDef.parse(first) is first
    assert first != ServerDef.parse({"cluster": {"w": ["a:1"]}, "task": {"type": "w"}})


def test_a_task_type_outside_the_cluster_is_a_plain_client():
    assert described(ServerDef.parse({"cluster": JOBS, "task": {"type": "evaluator", "index": 0}})) == (
        JOBS,
        None,
        None,
    )


@pytest.mark.parametrize("name", ["cluster", "job", "task", "no"])
def test_a_job_may_be_named_like_a_keyword(name):
    for text in (f"{name}:\n- a:1", f"{name}:\n  0: a:1", json.dumps({name: {0: "a:1"}})):
        assert ServerDef.parse(text).jobs == {name: {0: "a:1"}}


def job_bytes(**job):
    return cluster_pb2.ClusterDef(job=[job]).SerializeToString()


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ({"w": ["a:1"], "ps": ["A:1"]}, "'a:1' is repeated: it is both /job:ps/replica:0/task:0 and /job:w"),
        ({"w": ["a:1", "b"]}, "'b' of /job:w/replica:0/task:1 has no port"),
        ({"w": ["::1:80"]}, "'::1:80' .* is malformed"),
        ({"w": ["a:0"]}, "'a:0' .* is malformed"),
        ({"w": ["a:65536"]}, "'a:65536' .* is malformed"),
        ({"w": ["a:1,b:1"]}, "'a:1,b:1' .* is malformed"),
        ({"w": ["0.0.0.0:1"]}, "'0.0.0.0:1' .* names no machine"),
        ({"w": [2222]}, "task:0 is 2222"),
        ({"w": {0: "a:1", "00": "b:1"}}, "index in job 'w': 0 is repeated"),
        ({"w": {-1: "a:1"}}, "-1 in job 'w' is not a task index"),
        ({"w": {True: "a:1"}}, "True in job 'w' is not a task index"),
        ({"w/x": ["a:1"]}, "'w/x' is not a job name"),
        ({"w": {"a:1"}}, "the job 'w' is"),
        ({"w": [f"a:{port}" for port in range(1, 10_002)]}, "at most 10000 tasks"),
        ('{"w": ["a:1"], "w": ["b:1"]}', "key 'w' is repeated"),
        ("w:\n  0: a:1\n  0: b:1", "key '0' is repeated"),
        ('job { name: "w" tasks { key: 1 value: "a:1" } tasks { key: 1 value: "b:1" } }', "job 'w': 1 is repeated"),
        ('job { name: "w" tasks { value: "a:1" } taks { key: 1 value: "b:1" } }', "taks"),
        (job_bytes(name="w", tasks={0: "a:1"}) + job_bytes(name="w", tasks={1: "b:1"}), "job 'w' is repeated"),
        (MESSAGE.SerializeToString()[:30], "cut short"),
        (cluster_pb2.ServerDef(cluster=MESSAGE.cluster, job_name="chief"), "own job 'chief' is not in the cluster"),
        (cluster_pb2.ServerDef(cluster=MESSAGE.cluster, protocol="mpi"), "protocol 'mpi'"),
        ({"cluster": JOBS, "task": {"type": "worker", "index": 1}}, r"task:1 is not in the cluster.*\[0, 2\]"),
        ({"cluster": JOBS, "task": {"type": "worker"}}, "needs an index"),
        ({"cluster": JOBS, "task": {"type": "Worker", "index": 0}}, "own job 'Worker' is not in the cluster"),
        ({"cluster": JOBS, "task": {"index": 0}}, '"task" is'),
        ({"task": {"type": "worker", "index": 0}}, "no cluster"),
        ('{"w": ["a:1"', "not valid JSON.*line 1"),
        ("w:\n- [::1]:80", "IPv6 address needs quotes"),
        ("w: [a:1]\n---\nw: [b:1]", "2 YAML documents"),
        ("w: &w [*w]", "not valid YAML"),
        ('{"w":' * 5000, "nested too deeply"),
        (b" " * (5 << 20), "at most 4 MiB"),
        ("missing.yaml", "no ServerDef file 'missing.yaml'"),
        ("", "lists no tasks"),
        ({"w": []}, "lists no tasks"),
        (["a:1"], "is not a ServerDef"),
        (None, "is not a ServerDef"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_what_is_wrong_or_ambiguous_is_refused_by_name(source, named):
    with pytest.raises(InvalidArgumentError, match=named):
        ServerDef.parse(source)


def test_an_error_in_a_file_names_the_file(tmp_path):
    (tmp_path / "bad.yaml").write_text("worker: [a]")
    with pytest.raises(InvalidArgumentError, match=r"bad\.yaml.*has no port"):
        ServerDef.parse(tmp_path / "bad.yaml")
    with pytest.raises(InvalidArgumentError, match="directory"):
        ServerDef.parse(tmp_path)


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@settings(max_examples=300)
@given(st.sampled_from([MESSAGE.SerializeToString(), *map(str.encode, TEXTS.values())]), st.data())
def test_damaged_input_is_refused_or_read_as_a_valid_cluster(original, data):
    start = data.draw(st.integers(0, len(original)))
    damaged = original[:start] + data.draw(st.binary(max_size=3)) + original[start + data.draw(st.integers(0, 20)) :]
    with contextlib.suppress(InvalidArgumentError):
        parsed = ServerDef.parse(damaged)
        assert ServerDef(parsed.jobs, parsed.job, parsed.task) == parsed
