"""Each shard is tokenised once, whatever happens to the processes and to the cache."""

import errno
import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from distsess import cache as the_cache
from distsess.cli.app import app
from distsess.errors import InputError, RunError
from distsess.formats.parallel import spreading_over
from tests.support.corpora import Numbers, readings, samples, write_numbers
from tests.support.text import cached_sequences, write
from tests.support.waiting import is_gone, wait_until


@pytest.fixture
def expected():
    return write_numbers(Path("data"))


def opened(log, train="data"):
    return Numbers(log, train=train).dataset("train")


def entries(cache):
    return sorted(cache.glob("sequences-4/*/sequences"))


def age(cache, days):
    for path in cache.rglob("*"):
        os.utime(path, (then := time.time() - days * 86400, then))


def test_shards_are_tokenised_once_side_by_side(log, expected, in_parallel):
    Path("data/0001-empty.txt").touch()
    dataset = opened(log)
    assert samples(dataset) == expected and dataset.counts == {"lines": 12}
    helpers = {int(process) for _, process, _ in readings(log)}
    assert len(helpers - {os.getpid()}) == 2 and all(map(is_gone, helpers))
    Path("data").rename("moved")
    write(Path("moved/9.txt"), ["9 9"])
    assert samples(opened(log, "moved")) == [*expected, ([9, 9], 1)]
    assert [reading[:2] for reading in readings(log)[4:]] == [["9.txt", str(os.getpid())]]


def test_any_32_bit_integers_are_kept():
    given = [[-(2**31), 2**31 - 1], np.arange(6, dtype=np.int32)[::2], np.array([-1, 5]), []]
    sequences = cached_sequences(write(Path("a.txt"), ["a"]), None, lambda _: given)
    assert [each.tolist() for each in sequences] == [list(each) for each in given]


def test_a_bad_row_is_named_from_a_helper_and_finished_shards_stay(log, in_parallel):
    Path("data").mkdir()
    for n in range(4):  # the largest go first
        write(Path(f"data/{n}.jsonl"), [f'{{"text": "{n} 1"}}'] * 9)
    write(Path("data/4.jsonl"), ['{"text": "4 1"}', "{"])
    with pytest.raises(InputError, match=r"^data/4\.jsonl, line 2: expected one JSON object"):
        opened(log)
    write(Path("data/4.jsonl"), ['{"text": "4 1"}'])
    log.unlink()
    assert len(opened(log)) == 37
    assert len(readings(log)) <= 2  # the mended one, and one that was under way


def test_a_helper_that_dies_names_its_shard(log, expected, in_parallel, monkeypatch):
    monkeypatch.setattr(Numbers, "sequences", lambda *_: os.kill(os.getpid(), 9))
    with pytest.raises(RunError, match=r"data/000\d.txt: .* got signal 9"):
        opened(log)


@pytest.mark.parametrize("number", [9, 2], ids=["SIGKILL", "Ctrl-C"])
def test_a_signal_costs_only_the_shard_under_way(log, expected, cache, number, in_parallel):
    write(Path("data/9.txt"), ["9 9", "wait"])

    def build():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        opened(log)

    (builder := multiprocessing.get_context("fork").Process(target=build)).start()
    try:
        wait_until(lambda: len(entries(cache)) == 4 and len(readings(log)) == 5)
    finally:
        os.kill(builder.pid, number)
        builder.join()
    wait_until(lambda: all(is_gone(int(process)) for _, process, _ in readings(log)))
    assert list(cache.glob("sequences-4/unfinished/*"))
    Path(f"{log}.go").touch()
    assert samples(opened(log)) == [*expected, ([9, 9], 1)]
    assert [shard for shard, *_ in readings(log)[5:]] == ["9.txt"]
    assert not list(cache.glob("sequences-4/unfinished/*"))


@pytest.mark.parametrize("locks", ["fail", "bind one machine"])
def test_two_writers_with_no_lock_between_them_leave_one_whole_entry(monkeypatch, locks):
    def flock(*_):
        if locks == "fail":
            raise OSError(errno.ENOLCK, "No locks available")

    def overtaken(folder):
        (folder / "a").write_text("first")
        monkeypatch.setattr("socket.gethostname", lambda: "other" if locks != "fail" else "one")
        the_cache.cached("tables-2", 1, lambda other: (other / "a").write_text("second"))
        (folder / "b").write_text("first")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr("socket.gethostname", lambda: "one")
    entry = the_cache.cached("tables-2", 1, overtaken)
    assert {path.name: path.read_text() for path in entry.iterdir()} == {"a": "second"}


DAMAGE = {
    "cut short": lambda path: os.truncate(path, 10),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "one token": lambda path: path.write_bytes(b"\x7f" + path.read_bytes()[1:]),
    "no summary": lambda path: os.truncate(path.with_name("summary.json"), 0),
    "removed": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_tokens_are_made_again(log, expected, cache, damage, while_open):
    dataset = opened(log)
    DAMAGE[damage](entries(cache)[0])
    assert samples(dataset if while_open else opened(log)) == expected
    assert len(readings(log)) <= 5


def test_a_damaged_digest_is_computed_again(log, expected, cache):
    opened(log)
    for path in cache.glob("digests/*/sha256"):
        os.truncate(path, 0)
    assert samples(opened(log)) == expected and len(readings(log)) == 4


def test_damage_that_cannot_be_removed_asks_for_another_cache(log, expected, cache, monkeypatch):
    opened(log)
    os.truncate(entries(cache)[0], 1)
    monkeypatch.setattr(the_cache, "discard", lambda path: None)
    with pytest.raises(InputError, match=r"is damaged .* set DISTSESS_CACHE"):
        opened(log)
    monkeypatch.setenv("DISTSESS_CACHE", "another")
    assert samples(opened(log)) == expected


def test_a_cache_that_cannot_be_written_serves_what_it_holds(log, expected, monkeypatch):
    opened(log)
    shutil.copytree("data", "copy")
    monkeypatch.setattr(os, "access", lambda *_: False)  # a mode would not stop root
    task = Numbers(log, train="copy")
    task.take_inventory()
    assert samples(task.dataset("train")) == expected and task.inventory.identity("copy")
    write(Path("copy/9.txt"), ["9 9"])
    with pytest.raises(InputError, match="cannot write the cache"):
        opened(log, "copy")


def test_a_shard_that_changes_in_place_and_a_subclass_get_their_own_tokens(log, expected):
    class Other(Numbers):
        def sequences(self, *_):
            return [[7, 7]]

    path = Path("data/0000.txt")
    opened(log)
    before = path.stat()
    path.write_text(path.read_text().replace("0", "5"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert samples(opened(log))[0] == ([5, 5, 1], 1)
    assert samples(Other(log, train="data").dataset("train")) == [([7, 7], 1)] * 4


def test_a_shard_that_changes_while_it_is_read_is_not_cached(cache):
    path = write(Path("a.txt"), ["before"])
    with pytest.raises(InputError, match="not the content that the run found"):
        cached_sequences(path, None, lambda _: [[len(write(Path(path), ["after"]))]])
    assert not entries(cache)


def sent_to_a_worker(log):
    task = Numbers(log, train="data")
    task.take_inventory()
    task.dataset("train")
    return pickle.loads(pickle.dumps(task))


def test_a_worker_that_has_the_cache_needs_no_text(log, expected):
    task = sent_to_a_worker(log)
    shutil.rmtree("data")
    assert samples(task.dataset("train")) == expected


def test_a_worker_with_its_own_cache_gets_the_same_or_fails(log, expected, monkeypatch):
    task = sent_to_a_worker(log)
    write(Path("data/late.txt"), ["5 5"])
    monkeypatch.setenv("DISTSESS_CACHE", "second")
    assert samples(task.dataset("train")) == expected

    monkeypatch.setenv("DISTSESS_CACHE", "third")
    write(Path("data/0002.txt"), ["7 7 7"] * 3)
    with pytest.raises(InputError, match=r"data/0002\.txt: this is not the content"):
        task.dataset("train")

    write_numbers(Path("data"))
    monkeypatch.setattr(Numbers, "sequences", lambda *_: [[0, 0, 0]] * 3)
    with pytest.raises(InputError, match=r"data/0002\.txt: it gives other tokens here"):
        task.dataset("train")


def test_a_worker_with_another_tokenizer_fails_until_it_has_the_same(log, expected, monkeypatch):
    task = sent_to_a_worker(log)
    monkeypatch.setenv("DISTSESS_CACHE", "its own")
    with monkeypatch.context() as patch:
        patch.setattr(Numbers, "cache_key", lambda *_: "another version")
        patch.setattr(Numbers, "sequences", lambda *_: [[0, 0, 0]] * 3)
        with pytest.raises(InputError, match=r"other tokens here.*Install the same"):
            task.dataset("train")
    assert samples(task.dataset("train")) == expected


def test_nodes_are_asked_to_share_the_cache_until_they_do(log, expected, monkeypatch, caplog):
    def nodes(calls):
        with monkeypatch.context() as patch:
            patch.setenv("DISTSESS_CACHE", "shared")
            results = [call() for call in pickle.loads(pickle.dumps(calls))]
        yield from enumerate(results)
        return []

    monkeypatch.setattr("distsess.formats.parallel.BYTES_WORTH_A_CLUSTER", 0)
    with spreading_over(nodes):
        assert samples(opened(log)) == expected
        assert "Set DISTSESS_CACHE to one shared folder" in caplog.text
        caplog.clear()
        monkeypatch.setenv("DISTSESS_CACHE", "shared")
        assert samples(opened(log)) == expected
    assert "DISTSESS_CACHE" not in caplog.text and len(readings(log)) == 8


@pytest.mark.slow
def test_many_shards_cost_few_open_files(log):
    expected = write_numbers(Path("data"), 160)
    before = psutil.Process().num_fds()
    assert samples(opened(log)) == expected
    assert psutil.Process().num_fds() <= before + 128


def test_progress_is_told_within_and_between_shards(log, expected, monkeypatch, caplog):
    for name in ("SECONDS_TO_FIRST_LINE", "SECONDS_BETWEEN_LINES"):
        monkeypatch.setattr(f"distsess.formats.progress.{name}", 0)
    monkeypatch.setattr("distsess.formats.lines._BETWEEN_REPORTS", 10)
    with caplog.at_level(logging.INFO):
        opened(log)
    lines = [line for line in caplog.messages if line.startswith("Tokenising")]
    assert lines[0].startswith("Tokenising: 0 of 4 shards, 25% of") and lines[0].endswith("left")
    assert lines[-1].startswith("Tokenising: 4 of 4 shards, 100% of")


def cache_command(capsys, *arguments):
    app(["cache", *arguments], standalone_mode=False)
    return capsys.readouterr().out


def test_pruning_takes_the_old_and_nothing_that_is_not_ours(log, expected, cache, capsys):
    assert "holds 0 bytes" in cache_command(capsys, "--max-size=0")
    opened(log)
    others = [cache / "mlruns" / ("a" * 32), cache / "sequences-4" / "notes"]
    for folder in [*others, cache / "sequences-4/unfinished" / ("b" * 32)]:
        folder.mkdir(parents=True)
    age(cache, days=10)
    assert "sequences" in cache_command(capsys) and len(entries(cache)) == 4
    cache_command(capsys, "--max-size=50GB")
    assert len(entries(cache)) == 4 and not list(cache.glob("*/unfinished/*"))
    opened(log, "data/0001.txt")
    assert "in use in the last 15 minutes" in cache_command(capsys, "--max-size=0")
    assert len(entries(cache)) == 1 and all(folder.exists() for folder in others)
    assert len(list(cache.glob("digests/*/sha256"))) == 1


def test_pruning_to_a_size_takes_the_longest_unused(log, expected, cache, capsys):
    dataset = opened(log)
    age(cache, days=1)
    oldest, *rest = entries(cache)
    os.utime(oldest.parent, (0, 0))
    size = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    cache_command(capsys, f"--max-size={size - 1}B")
    assert entries(cache) == rest and samples(dataset) == expected
    with pytest.raises(InputError, match="--max-size: expected a size such as 50GB"):
        cache_command(capsys, "--max-size=much")
    assert "Removed 0 bytes" in cache_command(capsys, "--max-size=50GB")


def test_a_live_process_keeps_its_entries_fresh(log, expected, cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(the_cache, "SECONDS_BETWEEN_MARKS", 0.01)
        patch.setattr(the_cache, "_in_use", set())
        the_cache._start_marking.cache_clear()
        opened(log)
        age(cache, days=1)
        wait_until(lambda: all(time.time() - p.parent.stat().st_mtime < 60 for p in entries(cache)))
