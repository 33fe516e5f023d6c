"""A write is all or nothing, and otherwise does what a plain write does."""

import stat
from contextlib import ExitStack

from icap.files import atomic, write_text


def test_several_writers_of_one_file_all_succeed(tmp_path):
    with ExitStack() as writers:
        for _ in range(20):
            writers.enter_context(atomic(tmp_path / "data")).write_text("whole")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("data", "whole")]


def test_a_link_stays_a_link_and_a_private_file_stays_private(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_text(link, "new")
    assert link.is_symlink() and target.read_text() == "new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
