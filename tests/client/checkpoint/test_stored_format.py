"""The files in written_by_0.1 are never written again: every release must read them as they are.

A Manager saved them twice, from two workers and the client, so the last of the four shards is the empty one.
"""

from pathlib import Path

import ml_dtypes
import numpy as np

import eagerly as eg
from checkpoint_samples import assert_holds

DIRECTORY = Path(__file__).with_name("written_by_0.1")
CONTENT = {
    "table": np.arange(10, dtype=np.float32).reshape(5, 2),
    "layer/w": np.array([[1.5, -2], [0.25, 3]], ml_dtypes.bfloat16),
    "layer/mask": np.array([True, False]),
    "words": np.array(["één".encode(), b"", b"b\0"], object),
    "phase": np.complex128(1 - 2j),
    "none": np.empty((0, 3), np.uint8),
    "step": np.int64(7),
}


def test_a_checkpoint_of_the_first_release_is_read():
    assert_holds(eg.checkpoint.load(DIRECTORY), CONTENT)


def test_a_manager_resumes_from_the_first_release():
    table = eg.Variable(np.zeros((5, 2), np.float32))
    assert eg.checkpoint.Manager(DIRECTORY).restore({"table": table}) == 7
    assert table.numpy().tolist() == CONTENT["table"].tolist()
