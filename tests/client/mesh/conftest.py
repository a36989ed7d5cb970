import pytest

import eagerly as eg
from eagerly._distributed.mesh import splits


@pytest.fixture(params=["small", "large"])
def mesh(request, module_ctx, monkeypatch):
    """Three workers. "large" lowers the sizes from which tensors are split, blocked and sent in rounds."""
    if request.param == "large":
        for name, size in {"SPLIT_FROM": 24, "BLOCK_BYTES": 40, "SCATTERED_FROM": 48, "ROUND_BYTES": 64}.items():
            monkeypatch.setattr(splits, name, size)
    yield eg.Mesh(module_ctx.tasks("worker"))
    module_ctx.sync()
