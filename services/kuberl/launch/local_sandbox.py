"""A sandbox service inside this process, for commands that start no job."""

import asyncio
import contextlib
import datetime
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from kuberl.executions import sandbox_folder
from kuberl.host import cores
from kuberl.mesh import identity
from kuberl.mesh.client import connect
from kuberl.mesh.node import Node, Placement
from kuberl.sandbox import main as sandbox
from kuberl.spec.services import Sandbox

# Opens a new sandbox folder, and yields its address in the form that the scorer takes.
Folders = Callable[[], contextlib.AbstractAsyncContextManager[dict[str, str]]]


@contextlib.asynccontextmanager
async def local_sandbox(settings: Sandbox) -> AsyncIterator[Folders]:
    now = datetime.datetime.now(datetime.UTC)
    lifetime = datetime.timedelta(days=30)
    authority = identity.new_authority(now)
    with tempfile.TemporaryDirectory(prefix="kuberl-") as private:
        for role in ("sandbox", "reward"):
            identity.issue(authority, role, now, lifetime).write(Path(private, role))
        node = Node(Placement("sandbox", "sandbox-0", "127.0.0.1", 0, 0, "", Path(private, "sandbox")))
        serving = asyncio.create_task(sandbox.main(node, cores(), confined=not settings.unconfined))
        try:
            while not node.ready and not (await asyncio.wait([serving], timeout=0.02))[0]:
                pass
            if serving.done():
                serving.result()
            link = connect(identity.issue(authority, "coordinator", now, lifetime), "sandbox", node.member.address)

            @contextlib.asynccontextmanager
            async def folder() -> AsyncIterator[dict[str, str]]:
                async with sandbox_folder(link, settings.limits) as place:
                    yield {"identity": f"{private}/reward", "address": place.address, "lease": place.lease}

            yield folder
            await link.close()
        finally:
            node.stop()
            await asyncio.wait([serving])
            await node.close()
