"""Collectives: their schedules, and the ops that run them. Importing this package registers the ops."""

from eagerly_core.collectives import moving, overlapped, sorting
from eagerly_core.collectives.groups import group_collective
from eagerly_core.collectives.parts import collective

__all__ = ["collective", "group_collective", "moving", "overlapped", "sorting"]
