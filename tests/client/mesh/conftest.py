import pytest

import eagerly as eg
from meshes import lower_thresholds


@pytest.fixture(params=["small", "large"])
def mesh(request, module_ctx, monkeypatch):
    """Three workers. "large" lowers the sizes from which tensors are split, blocked and sent in rounds."""
    if request.param == "large":
        lower_thresholds(monkeypatch)
    yield eg.Mesh(module_ctx.tasks("worker"))
    module_ctx.sync()
