"""Atomic replacement of output files."""

import errno
import os
import stat
import sys
from pathlib import Path

import pytest

from priorfit.cli.messages import UsageError
from priorfit.cli.streams import validate_distinct_paths
from priorfit.files import open_atomic_output, wrap_output


def test_temporary_file_exists_only_while_writing(tmp_path):
    with open_atomic_output(tmp_path / "out") as stream:
        assert list(tmp_path.iterdir()) == []
        stream.write(b"new")
        assert [path.suffix for path in tmp_path.iterdir()] == [".tmp"]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out": b"new"}


def test_missing_directory_raises_before_any_write(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        open_atomic_output(tmp_path / "absent" / "out").__enter__()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can assign an owner")
def test_replaced_file_keeps_owner_group_and_mode(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    os.chown(path, 1234, 4321)
    path.chmod(0o640)
    with open_atomic_output(path) as stream:
        stream.write(b"new")
    status = path.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (1234, 4321, 0o640)
    assert path.read_text() == "new"


def test_path_of_open_descriptor_appends_to_its_file(tmp_path):
    log_path, link_path = tmp_path / "run.log", tmp_path / "link"
    log_path.write_text("old\n")
    with log_path.open("a") as log:
        link_path.symlink_to(f"/dev/fd/{log.fileno()}")
        for path in (link_path.readlink(), link_path):
            with open_atomic_output(path) as stream:
                stream.write(b"new\n")
        log.write("end\n")
    assert log_path.read_text() == "old\nnew\nnew\nend\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_device_error_names_the_path():
    with (
        pytest.raises(OSError, match=r"No space.*/dev/full"),
        open_atomic_output("/dev/full") as out,
    ):
        out.write(b"new")


def test_invalid_argument_on_windows_is_a_broken_pipe(monkeypatch):
    class ClosedPipe:
        def write(self, content):
            raise OSError(errno.EINVAL, "Invalid argument")

    with monkeypatch.context() as patch, pytest.raises(BrokenPipeError):
        patch.setattr(sys, "platform", "win32")
        wrap_output(ClosedPipe, "standard output").write(b"row")


def test_new_paths_that_differ_in_case_clash_on_macos(tmp_path, monkeypatch):
    input_path, output_path, model_path = (str(tmp_path / name) for name in ("in", "Out", "out"))
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="the same file"):
        patch.setattr(sys, "platform", "darwin")
        validate_distinct_paths(input_path, output_path, {"--save": model_path})
