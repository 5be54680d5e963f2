"""Writing and locking, also on disks that lack what a local one has."""

import errno
import io
import os
import threading
from contextlib import ExitStack
from unittest import mock

import pytest

from bayes_avu._support.files import locked, replacing, write_bytes, write_rows

fcntl = pytest.importorskip("fcntl")


def test_an_abandoned_scratch_file_is_cleared_and_a_live_one_is_not(tmp_path):
    for name in (".a.csv.0123abcd.partial", ".notes.partial"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    with replacing(tmp_path / "b.csv") as scratch:
        write_bytes(tmp_path / "c.csv", b"")
        assert set(tmp_path.glob(".*")) == {scratch, tmp_path / ".notes.partial"}


def test_no_file_is_locked_while_it_is_written_which_a_share_would_refuse(tmp_path):
    with replacing(tmp_path / "a") as scratch, io.FileIO(scratch) as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        other.close()
        scratch.write_text("whole")
    assert (tmp_path / "a").read_text() == "whole"


def test_a_private_file_is_replaced_on_a_disk_without_chmod_and_stays_private(tmp_path):
    (file := tmp_path / "a").touch(0o600)
    with mock.patch("os.chmod", side_effect=PermissionError), locked(tmp_path):
        write_bytes(file, b"new")
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_disk_without_locks_is_named(tmp_path):
    with (
        mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")),
        pytest.raises(ValueError, match="cannot lock .*my_job.*local"),
        locked(tmp_path / "my_job"),
    ):
        pass


def test_a_lock_excludes_until_any_thread_frees_it(tmp_path):
    held = ExitStack()
    held.enter_context(locked(tmp_path))
    with pytest.raises(ValueError, match="another process"), locked(tmp_path):
        pass
    (closer := threading.Thread(target=held.close)).start()
    closer.join()
    with locked(tmp_path):
        pass


@pytest.mark.parametrize(("bom", "start"), [(False, b""), (True, b"\xef\xbb\xbf")])
def test_a_table_can_be_marked_for_excel(tmp_path, bom, start):
    write_rows(tmp_path / "a.csv", [{"label": "é"}], ["label"], bom=bom)
    assert (tmp_path / "a.csv").read_bytes() == start + "label\r\né\r\n".encode()
