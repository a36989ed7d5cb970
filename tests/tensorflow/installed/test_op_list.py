"""The list of ops in docs/tensorflow.md. Run as a script, this file rewrites it."""

import textwrap
from pathlib import Path

from tensorflow.python.framework import op_def_registry

from eagerly_tensorflow.serving import components, ops

PAGE = Path(__file__).parents[3] / "docs/tensorflow.md"
START = "```text\n"


def current_page():
    names = [name for name in {*ops.served(), *components.OPS} if name[0] != "_" and op_def_registry.get(name)]
    return f"{PAGE.read_text().partition(START)[0]}{START}{textwrap.fill(' '.join(sorted(names)), 120)}\n```\n"


def test_the_page_lists_each_served_op_that_tensorflow_has():
    assert PAGE.read_text() == current_page(), f"run {__file__} to update the list"


if __name__ == "__main__":
    PAGE.write_text(current_page())
