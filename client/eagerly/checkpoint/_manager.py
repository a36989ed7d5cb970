"""Numbered checkpoints in a directory, of which the latest few are kept."""

import contextlib
import logging
import operator
import re
from typing import Any

from eagerly.checkpoint import _state, _tasks
from eagerly.checkpoint._restore import restore
from eagerly.checkpoint._save import Snapshot
from eagerly_core import fs
from eagerly_core.checkpoint.bundle import index_path
from eagerly_core.checkpoint.claims import claim
from eagerly_core.checkpoint.directory import STATE_FILE, bundles, history, step_of, write_history
from eagerly_core.checkpoint.draft import PART, delete_all, delete_drafts, delete_unused_shards
from eagerly_core.checkpoint.turns import turn_at
from eagerly_core.errors import (
    AbortedError,
    DataLossError,
    EagerlyError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)

_log = logging.getLogger("eagerly")
_OURS = re.compile(r"ckpt-[0-9]+")
_ATTEMPTS = 5
_PRUNING_SECONDS = 600


class Manager:
    """Saves to `directory/ckpt-STEP`, and keeps the `keep` that were saved last, or all for None.

    All that it knows is in the directory, so a new process carries on where an old one stopped.
    `shared` is as for `save`.
    """

    def __init__(self, directory: fs.PathLike, keep: int | None = 3, *, shared: bool | None = None) -> None:
        _tasks.check_shared(shared)
        self._files = fs.Files(None)
        self._shared = shared
        self.directory = self._files.check(directory)
        self.keep = None if keep is None else _at_least(1, "keep", keep)

    def __repr__(self) -> str:
        return f"Manager({self.directory!r}, keep={self.keep})"

    @property
    def steps(self) -> list[int]:
        """The steps that can be restored, in the order in which they were saved."""
        return [step for step in map(step_of, self._history()) if step is not None]

    def save(self, step: int, state: _state.State) -> str:
        """Makes this the latest checkpoint, deletes the oldest, and returns the new prefix."""
        prefix = fs.join(self.directory, f"ckpt-{_at_least(0, 'step', step)}")
        snapshot = Snapshot(state, self._shared)
        with turn_at(self._files, self.directory, snapshot.check_cancelled):
            try:
                listed = self._history()
            except (DataLossError, InvalidArgumentError, NotFoundError) as error:
                # Refusing to save would lose more than the list does.
                _log.warning("starting a new list of checkpoints, and deleting none of the old: %s", error)
                listed = []
            self._sweep()
            if listed and prefix not in listed:
                # Should the saver die just after it has made the checkpoint, a later one will find it to delete.
                self._record([prefix, *listed])
            snapshot.write(self._files, prefix)
            with contextlib.suppress(DataLossError, InvalidArgumentError, NotFoundError):
                listed = listed and self._history()  # Another machine may have added to it.
            listed = [*(path for path in listed if path != prefix), prefix]
            self._record(listed)
            self._prune(listed)
        return prefix

    def restore(self, state: _state.State, *, step: int | None = None) -> int | None:
        """Restores the latest checkpoint, or that of `step`, and returns its step. Gives None if there is none.

        If the latest is damaged it raises, and does not fall back on an earlier one.
        """
        if step is None:
            paths = self._history()
            if not paths:
                return None
            path, step = paths[-1], step_of(paths[-1])
            if step is None:
                raise FailedPreconditionError(f"{path} has no step in its name; use eg.checkpoint.restore for it")
        else:
            step = _at_least(0, "step", step)
            path = fs.join(self.directory, f"ckpt-{step}")
            if not self._files.exists(index_path(path)):  # TensorFlow may have named it otherwise.
                path = {step_of(each): each for each in self._history()}.get(step, path)
        restore(path, state, shared=self._shared)
        return step

    def _history(self) -> list[str]:
        if self._files.exists(self.directory) and not self._files.is_directory(self.directory):
            raise FailedPreconditionError(f"{self.directory} is a file, but a Manager needs a directory")
        paths = history(self._files, self.directory)
        return [path for path in paths[:-1] if self._files.exists(index_path(path))] + paths[-1:]

    def _is_ours(self, path: str) -> bool:
        return bool(_OURS.fullmatch(path.removeprefix(self.directory + "/")))

    def _record(self, paths: list[str]) -> None:
        """Writes the list, and mends it if another machine has just deleted the checkpoint that it calls the latest."""
        for _ in range(_ATTEMPTS):
            try:
                write_history(self._files, self.directory, paths)
            except NotFoundError:
                continue  # Another machine took the unfinished list for a killed saver's.
            if not self._is_ours(paths[-1]) or self._files.exists(index_path(paths[-1])):
                return
            found = [fs.join(self.directory, name) for name in bundles(self._files, self.directory)]
            paths = list(filter(self._is_ours, found)) or paths
        raise AbortedError(f"another process keeps changing {self.directory}, so its list could not be written")

    def _prune(self, paths: list[str]) -> None:
        """The old ones stay listed until they are gone, so a kill in between leaks none."""
        if self.keep is None or len(paths) <= self.keep:
            return
        try:
            # Two machines that both pruned could each delete the checkpoint that the other keeps.
            with claim(self._files, fs.join(self.directory, STATE_FILE), _PRUNING_SECONDS) as is_ours:
                if is_ours and self._files.exists(index_path(paths[-1])):
                    delete_all(self._files, map(index_path, filter(self._is_ours, paths[: -self.keep])))
                    self._record(paths[-self.keep :])
            self._sweep()
        except EagerlyError as error:
            _log.warning("the checkpoint was saved, but older ones could not be deleted: %s", error)

    def _sweep(self) -> None:
        """Deletes the shards and drafts of steps that have no index, and unfinished lists."""
        names = set(self._files.list_directory(self.directory))
        for name in {match["prefix"] for match in map(PART.fullmatch, names) if match}:
            if (_OURS.fullmatch(name) or name == STATE_FILE) and index_path(name) not in names:
                delete_drafts(self._files, fs.join(self.directory, name))
                delete_unused_shards(self._files, fs.join(self.directory, name))


def _at_least(lowest: int, what: str, value: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and lowest <= (number := operator.index(value)) < 1 << 63:
            return number
    raise InvalidArgumentError(f"{what} must be a whole number from {lowest} on, not {value!r:.80}")
