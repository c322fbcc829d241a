"""Faults on either side of the moment at which a service starts to serve."""

_FAULT = """
import os, pathlib, time
from kuberl.mesh.node import Node
real, struck = Node.serve, pathlib.Path({struck!r})

async def serve(self, *services, **options):
    strikes = self.placement.role == {role!r} and not struck.exists()
    if strikes:
        struck.touch()
        {before}
    await real(self, *services, **options)
    if strikes:
        {after}

Node.serve = serve
"""


def fault(project, role, before="pass", after="pass"):
    """A patch for the role's first start. `after` runs before the process can answer any probe."""
    return _FAULT.format(struck=str(project.folder / "struck"), role=role, before=before, after=after)
