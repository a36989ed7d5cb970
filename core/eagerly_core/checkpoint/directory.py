"""Which checkpoint a path means, and the state file that lists those of a directory."""

import codecs
import re
import secrets
from collections.abc import Sequence

from google.protobuf import text_format

from eagerly_core import fs
from eagerly_core.checkpoint.bundle import BundleReader, index_path
from eagerly_core.checkpoint.draft import delete_all, write_file
from eagerly_core.checkpoint.reader import Reader
from eagerly_core.checkpoint.slice_files import SliceFilesReader
from eagerly_core.errors import DataLossError, EagerlyError, InvalidArgumentError, NotFoundError, UnimplementedError
from eagerly_protos.v1.checkpoint_pb2 import CheckpointState

STATE_FILE = "checkpoint"
_LARGEST_STATE = 16 << 20
_PART_OF_BUNDLE = re.compile(r"\.(index|meta|data-\d{5,}-of-\d{5,})$")
_V1_SHARD = re.compile(r"-(\d{5}|\?{5})-of-(\d{5}|\?{5})$")
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


def open_checkpoint(files: fs.Files, path: fs.PathLike) -> Reader:
    """Opens a prefix, one of a checkpoint's files, the latest in a directory, or a SavedModel's variables."""
    path = files.check(path)
    parent, name = fs.split(path)
    if not _is_bundle(files, path, guess=True):
        if (found := files.peek(path)) and found.is_directory:
            path = _choose(files, path)
        elif name in (STATE_FILE, *_SAVED_MODEL_FILES) and files.exists(path):
            path = _choose(files, parent)
        elif (prefix := _PART_OF_BUNDLE.sub("", path)) != path:
            path = prefix
    if _is_bundle(files, path):
        return BundleReader(files, path)
    if shards := _v1_shards(files, path):
        return SliceFilesReader(files, path, shards)
    raise NotFoundError(
        f"there is no checkpoint at {path}: neither {index_path(path)} nor a v1 file of that name exists"
        + _mention(bundles(files, fs.split(path)[0]))
    )


def _is_bundle(files: fs.Files, path: str, guess: bool = False) -> bool:
    # Adding to the name of a bucket would name another bucket.
    return not fs.split(path)[0].endswith("://") and bool((files.peek if guess else files.exists)(index_path(path)))


def _exists(files: fs.Files, path: str) -> bool:
    return _is_bundle(files, path) or bool(_v1_shards(files, path))


def _v1_shards(files: fs.Files, path: str) -> list[str]:
    if files.exists(path) and not _V1_SHARD.search(path):
        return [] if files.is_directory(path) else [path]
    directory, name = fs.split(path)
    stem = _V1_SHARD.sub("", name)
    found = [each for each in _names(files, directory) if each != stem and _V1_SHARD.sub("", each) == stem]
    if counts := [each[-5:] for each in found if each[-5:].isdigit()]:
        count = int(name[-5:] if name[-5:] in counts else counts[0])
        return [fs.join(directory, f"{stem}-{number:05}-of-{count:05}") for number in range(count)]
    return [each for each in files.glob(path) if not each.endswith(".meta")] if re.search(r"[*?]", name) else []


def _names(files: fs.Files, directory: str) -> list[str]:
    try:
        return files.list_directory(directory) if files.is_directory(directory) else []
    except UnimplementedError:
        return []


def bundles(files: fs.Files, directory: str) -> list[str]:
    """The prefixes in a directory, by rising step. Hidden files are left out: macOS adds some to archives."""
    names = [name for name in _names(files, directory) if name.endswith(".index") and name[0] != "."]
    return sorted((name.removesuffix(".index") for name in names), key=lambda name: (step_of(name) or 0, name))


def step_of(name: str) -> int | None:
    """The last number in a checkpoint's name, as in `ckpt-7` and `cp-0007.ckpt`."""
    numbers = re.findall(r"[0-9]+", _V1_SHARD.sub("", fs.split(name)[1]))
    return int(numbers[-1]) if numbers else None


def _mention(names: Sequence[str]) -> str:
    return f"; the directory has {'..., ' * (len(names) > 8)}{', '.join(names[-8:])}" if names else ""


def _choose(files: fs.Files, directory: str) -> str:
    if _is_bundle(files, variables := fs.join(directory, "variables", "variables"), guess=True):
        return variables
    if listed := history(files, directory):
        return listed[-1]
    old = {_V1_SHARD.sub("", name) for name in _names(files, directory) if re.search(r"\.ckpt[-\d]*(-of-\d+)?$", name)}
    if len(old) != 1:
        raise NotFoundError(f"there is no latest checkpoint in the directory {directory}{_mention(sorted(old))}")
    return fs.join(directory, *old)


def history(files: fs.Files, directory: str) -> list[str]:
    """The paths of a directory's checkpoints, the latest last. Only that one is known to exist, unless it is lost."""
    state = _read_state(files, fs.join(directory, STATE_FILE))
    if state.model_checkpoint_path:
        latest = _relocate(files, directory, state.model_checkpoint_path)
        if not _exists(files, latest):
            raise NotFoundError(
                f"{fs.join(directory, STATE_FILE)} says that the latest checkpoint is {state.model_checkpoint_path!r}, "
                f"which is missing{_mention(bundles(files, directory))}. Name a checkpoint, or delete that file"
            )
        listed = dict.fromkeys(_relocate(files, directory, each) for each in state.all_model_checkpoint_paths)
        return [*(each for each in listed if each != latest), latest]
    names = bundles(files, directory)
    if len({re.sub(r"[0-9]+(?=[^0-9]*$)", "0", name) for name in names}) > 1:
        raise InvalidArgumentError(
            f"cannot tell which checkpoint in {directory} is the latest{_mention(names)}. Name one of them"
        )
    return [fs.join(directory, name) for name in names]


def _relocate(files: fs.Files, directory: str, written: str) -> str:
    """A directory that was moved or copied still lists its old paths. Its own files come first."""
    written = _PART_OF_BUNDLE.sub("", written.strip()) or "."
    here = fs.join(directory, re.split(r"[/\\]", written)[-1])
    if fs.split(written)[0] == ".":
        return here
    as_written = written if "://" in written else fs.join(directory, written)
    if as_written.startswith(directory + "/") and _exists(files, as_written):
        return as_written
    # The file cannot send its reader to another scheme, or from a store to the local disk.
    elsewhere = fs.scheme_of(as_written) == fs.scheme_of(directory) and not _exists(files, here)
    return as_written if elsewhere else here


def _read_state(files: fs.Files, path: str) -> CheckpointState:
    if not files.exists(path) or files.is_directory(path):
        return CheckpointState()
    with files.open(path) as file:
        content = file.read(_LARGEST_STATE)
    try:
        text = content.decode(
            "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
        state = text_format.Parse("\n".join(text.splitlines()), CheckpointState())
        if not state.model_checkpoint_path:
            raise ValueError("it has no model_checkpoint_path")
    except (ValueError, text_format.ParseError) as error:
        raise DataLossError(
            f"{path} is damaged: {error!s:.200}. It should hold a line such as "
            'model_checkpoint_path: "ckpt-7"; mend it, delete it, or name a checkpoint'
        ) from None
    return state


def write_history(files: fs.Files, directory: str, paths: Sequence[str]) -> None:
    """Paths within the directory are written as bare names, so that it can be moved."""
    names = [path.removeprefix(directory + "/") for path in paths]
    state = CheckpointState(model_checkpoint_path=names[-1], all_model_checkpoint_paths=names)
    path = fs.join(directory, STATE_FILE)
    draft = f"{path}.saving-{secrets.token_hex(6)}"
    try:
        write_file(files, draft, [text_format.MessageToBytes(state)])
        files.replace(draft, path)
    except EagerlyError:
        delete_all(files, [draft])
        raise
