import errno
import os
import random

import pytest

from distsess.store import uncached

MB = 2**20


@pytest.fixture
def direct_writes(monkeypatch):
    """Any file system will do, since the flag is left out and its rule is checked here."""
    sizes, pwrite = [], os.pwrite

    def checked(descriptor, data, at):
        assert at % 4096 == len(data) % 4096 == 0
        sizes.append(len(data))
        return pwrite(descriptor, data, at)

    monkeypatch.setattr(uncached, "_is_on_a_local_disk", lambda path: True)
    monkeypatch.setattr(os, "O_DIRECT", 0, raising=False)
    monkeypatch.setattr(os, "pwrite", checked)
    return sizes


def write_here_and_there(folder):
    draws = random.Random(0)
    writes = [(0, 100), (100, 9 * MB + 1), (5000, 7), (12 * MB, MB), (MB - 1, 2 * MB), (2 * MB, 1)]
    with uncached.UncachedFile(folder / "ours") as ours, (folder / "plain").open("w+b") as plain:
        for at, size in writes:
            data, seen = draws.randbytes(size), []
            for file in (ours, plain):
                file.seek(at)
                seen.append((file.write(data), file.tell(), file.seek(MB), file.read(9)))
            assert seen[0] == seen[1]
    assert (folder / "ours").read_bytes() == (folder / "plain").read_bytes()


def test_it_holds_what_a_plain_file_would(tmp_path):
    write_here_and_there(tmp_path)


def test_all_but_the_edges_of_a_large_write_pass_the_cache(tmp_path, direct_writes):
    write_here_and_there(tmp_path)
    assert sum(direct_writes) > 11.5 * MB


def failing(number):
    def pwrite(*_):
        raise OSError(number, os.strerror(number))

    return pwrite


def test_a_refused_or_short_write_is_finished_plainly(tmp_path, direct_writes, monkeypatch):
    pwrite = os.pwrite
    for odd in (failing(errno.EINVAL), lambda file, data, at: pwrite(file, data[: MB // 2], at)):
        monkeypatch.setattr(os, "pwrite", odd)
        write_here_and_there(tmp_path)


def test_a_failing_disk_is_not_hidden(tmp_path, direct_writes, monkeypatch):
    monkeypatch.setattr(os, "pwrite", failing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        write_here_and_there(tmp_path)
