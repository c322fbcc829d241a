"""How torch writes a checkpoint to a disk or to an object store."""

import os
from pathlib import Path

from torch.distributed.checkpoint._fsspec_filesystem import FileSystem, FsspecWriter
from torch.distributed.checkpoint.filesystem import FileSystemWriter

from kuberl.runs import files


class _Store(FileSystem):
    def mkdir(self, path: str | os.PathLike[str]) -> None:
        """A store has no folders. s3fs would try to make the bucket, which a key to one prefix may not."""

    def rm_file(self, path: str | os.PathLike[str]) -> None:
        assert self.fs
        self.fs.rm_file(path)

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        """Without a bulk deletion, as in `files.remove`."""
        assert self.fs
        self.fs.cp_file(path, new_path)
        self.rm_file(path)


def writer_for(folder: Path) -> FileSystemWriter:
    if not files.is_remote(folder):
        return FileSystemWriter(folder)
    writer = FsspecWriter(str(folder))
    writer.fs = _Store()  # type: ignore[assignment]
    writer.fs.init_path(str(folder))
    return writer
