"""The user's files, for nodes that do not share the manifest's folder."""

import os
from pathlib import Path

from kuberl.errors import InputError
from kuberl.launch import bundle
from kuberl.spec import manifest
from kuberl.spec.job import JobSpec

MAX_BYTES = 256 << 20


class Shipment:
    """What the job names inside the manifest's folder is sent. What it names elsewhere must be on the node."""

    def __init__(self, spec: JobSpec, folder: Path) -> None:
        self._folder = folder
        # Neither an earlier run, which is never sent, nor what only pods have.
        settings = spec.model_dump()
        settings["mounts"] = []
        settings["code"]["configMap"] = None
        if spec.model.origin:
            settings["model"]["from"]["run"] = "earlier"
        self._spec = JobSpec.model_validate(settings)
        self._bundle = bundle.collect(self._spec, folder)
        self.paths = [path for path in self._bundle.files.values() if path.is_relative_to(folder)]
        named = ((key, Path(path)) for _, key, path, _ in manifest.local_paths(spec.model_dump(), folder))
        self.elsewhere = [str(p) for key, p in named if p.exists() and (key == "run" or not p.is_relative_to(folder))]

    def contents(self) -> dict[str, tuple[int, bytes]]:
        images = bundle.images_named(self._spec, self._folder, self._bundle).values()
        paths = [*self.paths, *(path for path in images if path.is_relative_to(self._folder))]
        if sum(map(os.path.getsize, paths)) > MAX_BYTES:
            raise InputError(
                f"{max(paths, key=os.path.getsize)}: it is the largest of the job's files, which are over the "
                f"{MAX_BYTES >> 20} MiB that is sent to a node; put it where all nodes see it, or in a bucket"
            )
        return {str(path.relative_to(self._folder)): (path.stat().st_mode & 0o700, path.read_bytes()) for path in paths}
