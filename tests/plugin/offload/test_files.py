"""The record of a file tier's tenants, with files that other runs and replicas have written."""

import os
import threading
import time
from pathlib import Path

import pytest

from kvscrub.plugin.engine.offload import file_ages
from kvscrub.plugin.engine.offload.files import Deletion, FileTier
from kvscrub.plugin.messages.forget import tenant_of

FIRST, SECOND = tenant_of("first"), tenant_of("second")
HOUR = 3600


class Folder:
    def __init__(self, root):
        self.root, self.base = root, f"{root}/a [model]_0123"

    def path_of(self, key):
        name = key[:-4].hex()
        return f"{self.base}_r0/{name[:3]}/{name[3:5]}_g0/{name}.bin"

    def start_run(self):
        return FileTier(self.base, self.path_of)

    def write(self, number, run=None, tenant=None, age=0):
        path = Path(self.path_of(key_of(number)))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"KV")
        os.utime(path, (time.time() - age,) * 2)
        if run:
            run.note_written(tenant, [key_of(number)])
            run._recorder.submit(lambda: None).result()
        return path

    @property
    def lists(self):
        return sorted(self.root.glob("*_kvscrub/*/*"))


def key_of(number):
    return bytes([number]) * 32 + bytes(4)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def test_a_forget_deletes_what_any_replica_wrote_for_the_tenant(folder):
    ours, peer = folder.start_run(), folder.start_run()
    paths = [folder.write(1, ours, FIRST), folder.write(2, peer, FIRST)]
    paths.append(folder.write(3, peer, SECOND))
    assert ours.forget(FIRST).result() == Deletion(2, is_complete=True)
    assert [path.exists() for path in paths] == [False, False, True]
    # The peer had listed the file, and writes it only now.
    late = folder.write(2)
    assert (ours.forget(FIRST).result().num_files, late.exists()) == (1, False)


def test_a_peers_file_that_lands_after_a_reset_is_still_listed(folder):
    ours, peer = folder.start_run(), folder.start_run()
    folder.write(1, peer, FIRST)
    assert ours.delete_all()
    late = folder.write(1)
    assert (ours.forget(FIRST).result().num_files, late.exists()) == (1, False)


def test_a_file_that_the_tenant_stores_during_a_forget_is_found_by_the_next(folder):
    run, may_delete = folder.start_run(), threading.Event()
    folder.write(1, run, FIRST)
    run._deleter.submit(may_delete.wait)
    first = run.forget(FIRST)
    folder.write(2, run, FIRST).unlink()
    may_delete.set()
    first.result()
    late = folder.write(2)
    assert (run.forget(FIRST).result().num_files, late.exists()) == (1, False)


def test_a_file_that_a_run_did_not_finish_is_deleted(folder):
    path = folder.write(1, folder.start_run(), FIRST)
    unfinished = path.rename(f"{path}_1f.tmp")
    assert folder.start_run().forget(FIRST).result().is_complete
    assert not unfinished.exists()


def test_files_from_before_kvscrub_are_admitted_to_until_a_reset(folder):
    old = folder.write(1)
    run = folder.start_run()
    folder.write(2, run, FIRST)
    assert run.forget(FIRST).result() == Deletion(1, is_complete=False)
    folder.write(3, run, SECOND)
    of_another_model = folder.root / "b_4567_r0" / old.name
    of_another_model.parent.mkdir()
    of_another_model.touch()
    assert run.delete_all()
    assert (list(folder.root.rglob("*.bin")), folder.lists) == ([of_another_model], [])
    assert folder.start_run().forget(FIRST).result().is_complete


def test_a_file_that_could_not_be_listed_is_admitted_to_by_later_runs_too(folder):
    run = folder.start_run()
    Path(f"{folder.base}_kvscrub/{FIRST:016x}").touch()
    folder.write(1, run, FIRST)
    assert not run.forget(SECOND).result().is_complete
    assert not folder.start_run().forget(SECOND).result().is_complete


def test_a_file_that_cannot_be_deleted_is_admitted_to_and_tried_again(folder, monkeypatch):
    run = folder.start_run()
    path, unlink = folder.write(1, run, FIRST), Path.unlink

    def refuse(one, **options):
        if one == path:
            raise PermissionError(one)
        unlink(one, **options)

    with monkeypatch.context() as patches:
        patches.setattr(Path, "unlink", refuse)
        assert run.forget(FIRST).result() == Deletion(0, is_complete=False)
    assert run.forget(FIRST).result() == Deletion(1, is_complete=True)
    folder.write(1, run, FIRST)
    monkeypatch.setattr(Path, "unlink", refuse)
    assert not run.delete_all()
    assert not run.forget(FIRST).result().is_complete


def test_a_list_cannot_name_a_file_outside_the_tier(folder):
    run, other = folder.start_run(), folder.root / "other.bin"
    other.touch()
    folder.write(1, run, FIRST)
    (one,) = folder.lists
    one.write_bytes(b"_r0/../other.bin\n\xff\n" + one.read_bytes())
    assert (run.forget(FIRST).result().num_files, other.exists()) == (1, True)


def test_a_file_expires_after_its_last_use_and_its_transfer(folder):
    run = folder.start_run()
    paths = [folder.write(number) for number in range(4)]
    run.ages.start(map(key_of, range(4)), used_at=0)
    run.ages.note_used([key_of(1)], now=10)
    while run.expire(before=5, most=1, is_in_transfer=key_of(0).__eq__):
        pass
    run.wait_for_deletions()
    assert [path.exists() for path in paths] == [True, True, False, False]
    assert run.ages.oldest_use() == 0


def test_a_sweep_deletes_the_old_files_whose_use_this_run_does_not_follow(folder, monkeypatch):
    monkeypatch.setattr(file_ages, "MOST_FILES_WITH_AGES", 1)
    earlier, run = folder.start_run(), folder.start_run()
    paths = [folder.write(1, earlier, FIRST, HOUR), folder.write(2, earlier, SECOND)]
    paths += [folder.write(number, age=HOUR) for number in (3, 4)]
    run.ages.start([key_of(3), key_of(4)], used_at=0)
    for one in folder.lists:
        os.utime(one, (time.time() - HOUR,) * 2)
    run.close()  # It then stops after the first sweep.
    run.start_sweeps(seconds=300)
    for thread in threading.enumerate():
        if thread.name == "kvscrub_sweep_files":
            thread.join()
    assert [path.exists() for path in paths] == [False, True, True, False]
    assert [one.parent.name for one in folder.lists] == [f"{SECOND:016x}"]
