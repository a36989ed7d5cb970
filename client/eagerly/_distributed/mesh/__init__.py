"""The mesh: a device whose tensors are split over its members."""

from eagerly._distributed.mesh.device import Mesh

__all__ = ["Mesh"]
