"""Zip and tar archives, unpacked once into the cache."""

import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from filelock import FileLock

from mcn_keras.data.cache import cache_root, digest

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz")
MAX_BYTES, MAX_MEMBERS = 256 * 2**30, 5_000_000
# The least that a file takes on a disk.
BLOCK = 4096
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def unpacked(archive: Path) -> Path:
    """A folder with the archive's name and its contents."""
    status, name = archive.stat(), archive.name
    name = name[: -len(next(x for x in SUFFIXES if name.lower().endswith(x)))].strip(".") or "data"
    home = cache_root() / "archives" / digest(str(archive.resolve()))
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    folder, stamp = home / "files" / name, home / "stamp"

    def state() -> bytes:
        sizes = [(at / x).lstat().st_size for at, _, files in folder.walk() for x in files]
        return repr([status.st_size, status.st_mtime_ns, len(sizes), sum(sizes)]).encode()

    with FileLock(home / "lock"):
        if not stamp.exists() or stamp.read_bytes() != state():
            shutil.rmtree(folder.parent, ignore_errors=True)
            folder.mkdir(parents=True)
            try:
                (_unzip if archive.suffix.lower() == ".zip" else _untar)(archive, folder)
            except BaseException as error:
                shutil.rmtree(folder.parent, ignore_errors=True)
                if isinstance(error, (*DAMAGE, ValueError)):
                    cause = str(error).partition("\n")[0].rstrip(":")
                    raise ValueError(f"{archive} cannot be unpacked: {cause}") from None
                raise
            stamp.write_bytes(state())
    return folder


def _unzip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as content:
        members = content.infolist()
        for member in members:
            with suppress(UnicodeError):  # macOS writes names in UTF-8 without saying so.
                member.filename = member.filename.encode("cp437").decode()
            member.filename = member.filename.replace("\\", "/")  # As Windows tools write them.
        checked = list(_checked(((x, x.filename, x.file_size) for x in members), folder))
        content.extractall(folder, checked)


def _untar(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as content:
        members = _checked(((x, x.name, x.size) for x in content), folder)
        content.extractall(folder, members, filter="data")


def _checked[Member](members: Iterable[tuple[Member, str, int]], folder: Path) -> Iterator[Member]:
    """Each member, while its name is harmless and the sizes so far fit."""
    total, free = 0, 0.9 * shutil.disk_usage(folder).free
    for count, (member, name, size) in enumerate(members, 1):
        if os.path.isabs(name) or ".." in PurePosixPath(name).parts:  # noqa: PTH117
            raise ValueError(f"{name!r} would lie outside its folder.")
        if (total := total + max(size, BLOCK)) > MAX_BYTES or count > MAX_MEMBERS:
            raise ValueError(
                f"it is past the limit of {MAX_BYTES // 2**30} GiB or {MAX_MEMBERS:,} files. "
                "Unpack it yourself, and pass the folder."
            )
        if total > free:
            raise ValueError(
                f"it needs over {total / 1e9:.1f} GB in {cache_root()}. Free that much, or set "
                "MCN_CACHE_DIR to another disk."
            )
        yield member
