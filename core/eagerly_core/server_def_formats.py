"""Reads the formats of a ServerDef into one shape, TF_CONFIG's. `server_def` checks what they say.

The usual parsers of all four formats let the last of two equal keys win. Here that is an error.
"""

import codecs
import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from eagerly_core.errors import InvalidArgumentError
from eagerly_protos.v1 import cluster_pb2

MAX_BYTES = 4 << 20

_Key = TypeVar("_Key")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_TEXT_PROTO = re.compile(r"""\b(?:cluster|job)\s*[{<]|\bvalue\s*:\s*["']""")
_TENSORFLOW_ONLY_FIELD = re.compile(r"\b(?:default_session_config|cluster_device_filters|port)\s*[:{<]")


def unique(pairs: Iterable[tuple[_Key, Any]], what: str = "key") -> dict[_Key, Any]:
    found: dict[_Key, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidArgumentError(f"the {what} {key!r} is repeated; keep one of them")
        found[key] = value
    return found


def read_bytes(data: bytes) -> object:
    if len(data) > MAX_BYTES:
        raise InvalidArgumentError(f"a ServerDef may have at most {MAX_BYTES >> 20} MiB")
    # Both messages start with field 1, and each task brings a field 2, whose tag no text has.
    if not data.startswith(_BYTE_ORDER_MARKS) and data.startswith(b"\n") and b"\x12" in data:
        return _read_binary(data)
    # Names and addresses are ASCII, so only a comment can be in a legacy code page.
    return read_text(data.decode(json.detect_encoding(data), errors="replace"))


def read_text(text: str) -> object:
    text = "\n".join(text.replace("\ufeff", "").replace("\xa0", " ").rstrip("\x1a\0").splitlines())
    text = re.sub(r"(?m)^[ \t]*//.*", "", text)
    try:
        uncommented = re.sub("#.*", "", text)
        if _TEXT_PROTO.search(uncommented):
            return _read_text_proto(text, uncommented)
        try:
            return _read_proto_json(json.loads(text, object_pairs_hook=unique))
        except json.JSONDecodeError as error:
            # YAML also takes near-JSON: single quotes, trailing commas and comments.
            return _read_proto_json(_read_yaml(text, error))
    except RecursionError:
        raise InvalidArgumentError("it is nested too deeply to be a ServerDef") from None


def _read_yaml(text: str, as_json: json.JSONDecodeError) -> object:
    import yaml

    class Loader(yaml.BaseLoader):
        """Every scalar stays a string, so that a job may be called `no`."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            return unique(
                (self.construct_scalar(key), self.construct_object(value, deep=True)) for key, value in node.value
            )

    try:
        documents = [document for document in yaml.load_all(text.expandtabs(2), Loader) if document]
    except yaml.YAMLError as error:
        if text.lstrip().startswith("{"):
            raise InvalidArgumentError(f"it is not valid JSON: {as_json}") from None
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        hint = " (an IPv6 address needs quotes)" if re.search(r"[^\"']\[[0-9a-fA-F]*:[0-9a-fA-F]*:", text) else ""
        raise InvalidArgumentError(f"it is not valid YAML{hint}: {problem}") from None
    if len(documents) > 1:
        raise InvalidArgumentError(f"it holds {len(documents)} YAML documents; keep one")
    return documents[0] if documents else {}


def _read_proto_json(document: object) -> object:
    """Converts protobuf's JSON form of either message. Any other document passes unchanged."""
    if not isinstance(document, Mapping):
        return document
    cluster = document.get("cluster", document)
    jobs = cluster.get("job") if isinstance(cluster, Mapping) else None
    if not (isinstance(jobs, list) and jobs and all(map(_is_job_def, jobs))):
        return document
    return {
        "cluster": unique(((job["name"], job.get("tasks", {})) for job in jobs), "job"),
        "job_name": document.get("job_name", document.get("jobName")),
        "task_index": document.get("task_index", document.get("taskIndex", 0)),
        "protocol": document.get("protocol"),
    }


def _is_job_def(job: object) -> bool:
    return isinstance(job, Mapping) and isinstance(job.get("name"), str)


def _read_binary(data: bytes) -> object:
    for name in ("ClusterDef", "ServerDef"):
        message = _new_message(name)
        try:
            message.ParseFromString(data)
        except DecodeError:
            continue
        # A ServerDef that is read as a ClusterDef has a whole JobDef for a job's name.
        if name == "ServerDef" or not any(job.name.startswith("\n") for job in message.job):
            return _read_message(message)
    raise InvalidArgumentError("it is neither a serialized ServerDef nor a ClusterDef; it may be cut short")


def _read_text_proto(text: str, uncommented: str) -> object:
    message = _new_message("ServerDef" if re.search(r"\bcluster\s*:?\s*[{<]", uncommented) else "ClusterDef")
    try:
        # Skipping unknown fields would hide a misspelt `tasks`, so it is done only where TensorFlow's need it.
        text_format.Parse(text, message, allow_unknown_field=bool(_TENSORFLOW_ONLY_FIELD.search(uncommented)))
    except text_format.ParseError as error:
        raise InvalidArgumentError(f"it is not a valid text proto: {str(error)[:300]}") from None
    return _read_message(message)


def _read_message(message: Any) -> object:
    if message.DESCRIPTOR.name == "ClusterDef":
        return {"cluster": _read_jobs(message)}
    own = {"job_name": message.job_name, "task_index": message.task_index, "protocol": message.protocol}
    return {"cluster": _read_jobs(message.cluster), **own}


def _read_jobs(cluster: Any) -> dict[str, dict[int, str]]:
    jobs = (
        (job.name, unique(((task.key, task.value) for task in job.tasks), f"index in job {job.name!r}:"))
        for job in cluster.job
    )
    return unique(jobs, "job")


def _new_message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"eagerly.v1.{name}"))()


@functools.cache
def _pool() -> descriptor_pool.DescriptorPool:
    """cluster.proto with its map as a list of entries, which reads the same input and keeps repeated keys."""
    file = descriptor_pb2.FileDescriptorProto.FromString(cluster_pb2.DESCRIPTOR.serialized_pb)
    for message in file.message_type:
        for entry in message.nested_type:
            entry.options.map_entry = False
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
