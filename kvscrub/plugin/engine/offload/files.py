"""Finds and deletes the files of vLLM's file tier.

A file's name is its block's hash, which says nothing of its tenant, and the files outlive the
engine. So the record of ownership lies next to them, where a later run or another replica finds it:

    MODEL_HASH_r0/abc/de_g0/abcde....bin     vLLM's file of a block
    MODEL_HASH_kvscrub/DIGEST/WRITER         the paths that one run has written for one tenant
    MODEL_HASH_kvscrub/complete              there was no file yet when these lists were begun

Each run appends only to lists of its own, because appends from two hosts can overwrite each other
on NFS. The file system can be slow, so all but start-up and a reset use it from other threads.
"""

import glob
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import NamedTuple

from kvscrub.plugin.engine.offload.file_ages import FileAges
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages.forget import Tenant

_LEAST_SECONDS_BETWEEN_SWEEPS = 60
_SECONDS_FOR_A_WRITE = 600
"""A replica lists a file before it writes it, so a list that is younger than this must stay."""
_CLOSED = ".closed"
"""The ending of a list whose run has written every file in it, and adds no more."""
_BLOCK_FILE = re.compile(r"_r\d+/[0-9a-f]{3}/[0-9a-f]{2}_g(\d{1,9})/((?:[0-9a-f]{2})+)\.bin")
"""Whoever can write to a list must not be able to have any other file deleted."""


class Deletion(NamedTuple):
    num_files: int
    is_complete: bool
    """Whether the tenant is sure to have no file left."""


class FileTier:
    def __init__(self, base_path: str, path_of: Callable[[bytes], str]) -> None:
        self._base_path, self._path_of = base_path, path_of
        self._lists = Path(f"{base_path}_kvscrub")
        self._marker = self._lists / "complete"
        self._writer = uuid.uuid4().hex
        self._has_missed_a_file = False
        self._recorder = ThreadPoolExecutor(1, thread_name_prefix="kvscrub_list_files")
        self._deleter = ThreadPoolExecutor(1, thread_name_prefix="kvscrub_delete_files")
        self._is_closed = threading.Event()
        self.ages = FileAges()
        with suppress(OSError):
            if not self._marker.exists() and not any(files for _, files in self._walk(_raise)):
                self._mark_complete()

    def close(self) -> None:
        self._is_closed.set()

    # Tenants.

    def note_written(self, tenant: Tenant, keys: Iterable[bytes]) -> None:
        self._recorder.submit(self._append_to_list, tenant, list(keys))

    def note_unknown_tenant(self) -> None:
        """A file is being written that no list will have. No later run may rely on the lists."""
        if not self._has_missed_a_file:
            self._has_missed_a_file = True
            self._recorder.submit(self._marker.unlink, missing_ok=True)

    def forget(self, tenant: Tenant) -> Future[Deletion]:
        """No store of the tenant's may be running."""
        closed = self._recorder.submit(self._close_list, tenant)
        return self._deleter.submit(self._delete_listed, tenant, closed)

    def _close_list(self, tenant: Tenant) -> None:
        """A request that the tenant sends meanwhile begins a new list, which must not be lost."""
        own = self._lists / f"{tenant:016x}" / self._writer
        with suppress(OSError):
            own.rename(own.with_name(f"{uuid.uuid4().hex}{_CLOSED}"))

    def _append_to_list(self, tenant: Tenant, keys: list[bytes]) -> None:
        folder = self._lists / f"{tenant:016x}"
        lines = "".join(f"{self._path_of(key).removeprefix(self._base_path)}\n" for key in keys)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / self._writer).open("a") as file:
                file.write(lines)
        except OSError as error:
            if not self._has_missed_a_file:
                logger.warning("kvscrub cannot record whose files the tier writes: %s.", error)
            self._has_missed_a_file = True
            self._marker.unlink(missing_ok=True)

    def _delete_listed(self, tenant: Tenant, closed: Future[None]) -> Deletion:
        closed.result()
        folder, num_files = self._lists / f"{tenant:016x}", 0
        try:
            for one in _entries_of(folder):
                with suppress(FileNotFoundError):  # Another replica has forgotten it first.
                    num_files += sum(map(_delete_block, self._paths_in(one)))
                    if one.name != self._writer and _has_no_write_pending(one):
                        one.unlink()
            _remove_if_empty(folder)
            return Deletion(num_files, self._marker.exists() and not self._has_missed_a_file)
        except OSError as error:
            logger.warning("kvscrub could not delete all of a tenant's files: %s.", error)
            return Deletion(num_files, is_complete=False)

    def _paths_in(self, one_list: Path) -> Iterator[str]:
        with one_list.open(errors="replace") as lines:
            for line in lines:
                if _BLOCK_FILE.fullmatch(ending := line.rstrip("\n")):
                    yield self._base_path + ending

    # Retention.

    def expire(self, before: float, most: int, is_in_transfer: Callable[[bytes], bool]) -> bool:
        """Start to delete some files that were last used by then. Return whether more are left."""
        expired, has_more = self.ages.take_expired(before, most, is_in_transfer)
        if expired:
            self._deleter.submit(self._delete_expired, expired)
        return has_more

    def wait_for_deletions(self) -> None:
        self._deleter.submit(lambda: None).result()

    def start_sweeps(self, seconds: float) -> None:
        """Have the files that this engine has not used deleted `seconds` after they were written.

        They are from an earlier run, or from a replica that may have stopped.
        """

        def sweep_until_closed() -> None:
            while True:
                self._sweep(seconds)
                if self._is_closed.wait(max(seconds / 10, _LEAST_SECONDS_BETWEEN_SWEEPS)):
                    return

        threading.Thread(target=sweep_until_closed, name="kvscrub_sweep_files", daemon=True).start()

    def _delete_expired(self, keys: list[bytes]) -> None:
        errors = []
        for key in keys:
            try:
                _delete_block(self._path_of(key))
            except OSError as error:
                errors.append(error)
        _report("expired files", errors)

    def _sweep(self, seconds: float) -> None:
        def has_expired(path: Path) -> bool:
            name = _BLOCK_FILE.search(str(path))
            is_timed = name and _key_of(name) in self.ages
            return not is_timed and _seconds_since_write(path) > seconds

        errors = self._delete_files(has_expired, _SECONDS_FOR_A_WRITE)
        for one in self._all_lists(errors):
            with suppress(OSError):
                is_spent = not any(map(os.path.exists, self._paths_in(one)))
                if is_spent and _seconds_since_write(one) > _SECONDS_FOR_A_WRITE:
                    one.unlink()
                    _remove_if_empty(one.parent)
        _report("expired files", errors)

    # Everything.

    def delete_all(self) -> bool:
        """Return whether every file has gone, whoever wrote it. No store may be running here."""
        self._recorder.submit(lambda: None).result()
        self.ages.clear()
        errors: list[OSError] = []
        try:
            # The lists go first, so that a file which a replica writes meanwhile keeps its line.
            self._marker.unlink(missing_ok=True)
            for one in self._all_lists(errors):
                with suppress(FileNotFoundError):
                    if one.name == self._writer or _has_no_write_pending(one):
                        one.unlink()
                _remove_if_empty(one.parent)
        except OSError as error:
            errors.append(error)
        errors += self._delete_files(lambda path: True, -inf)
        if not errors:
            with suppress(OSError):
                self._mark_complete()
                self._has_missed_a_file = False
        _report("files", errors)
        return not errors

    def _delete_files(self, is_due: Callable[[Path], bool], folder_age: float) -> list[OSError]:
        """Empty folders that are older than `folder_age` go too, as there can be a million."""
        errors: list[OSError] = []
        for folder, files in self._walk(errors.append):
            for path in files:
                try:
                    if is_due(path):
                        path.unlink()
                except OSError as error:
                    errors.append(error)
            with suppress(OSError):
                if _seconds_since_write(folder) > folder_age:
                    folder.rmdir()
        return [error for error in errors if not isinstance(error, FileNotFoundError)]

    def _walk(self, on_error: Callable[[OSError], None]) -> Iterator[tuple[Path, list[Path]]]:
        """Yield each of vLLM's folders, after those inside it, with its files."""
        for rank in glob.glob(f"{glob.escape(self._base_path)}_r[0-9]*"):
            for folder, _, names in os.walk(rank, topdown=False, onerror=on_error):
                yield Path(folder), [Path(folder, n) for n in names if n.endswith((".bin", ".tmp"))]

    def _all_lists(self, errors: list[OSError]) -> Iterator[Path]:
        try:
            for folder in _entries_of(self._lists):
                if folder != self._marker and not folder.is_symlink():
                    yield from _entries_of(folder)
        except OSError as error:
            errors.append(error)

    def _mark_complete(self) -> None:
        self._lists.mkdir(exist_ok=True)
        self._marker.touch()


def _has_no_write_pending(one_list: Path) -> bool:
    return one_list.suffix == _CLOSED or _seconds_since_write(one_list) > _SECONDS_FOR_A_WRITE


def _delete_block(path: str) -> bool:
    """Return whether the file was there. If not, a run may have ended while it was writing it."""
    try:
        Path(path).unlink()
    except FileNotFoundError:
        for unfinished in Path(path).parent.glob(f"{Path(path).name}_*.tmp"):
            unfinished.unlink(missing_ok=True)
        return False
    return True


def _key_of(name: re.Match[str]) -> bytes:
    group, block_hash = name.groups()
    return bytes.fromhex(block_hash) + int(group).to_bytes(4, "big")


def _entries_of(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _seconds_since_write(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _raise(error: OSError) -> None:
    raise error


def _report(what: str, errors: list[OSError]) -> None:
    if errors:
        logger.warning("kvscrub could not delete all %s of the file tier: %s.", what, errors[0])
