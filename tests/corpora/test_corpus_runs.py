"""Runs on corpora of shards: on a disk and on S3."""

import gzip
import json
import logging
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distsess as ds
from distsess.cli.app import app
from distsess.formats.vocabulary import Vocabulary
from distsess.store.record import read_run
from tests.support.corpora import (
    Numbers,
    samples,
    train,
    write_numbers,
    write_shards,
)
from tests.support.s3 import SECRET
from tests.support.text import prepared, sentences, write


def joined(paths, name):
    Path(name).write_bytes(b"".join(Path(path).read_bytes() for path in paths))
    return name


@pytest.mark.slow
def test_shards_give_the_samples_of_one_file_with_its_fraction_and_weight():
    paths = write_shards(Path("data"))

    def splits(corpus, listed):
        entry = {"path": corpus, "fraction": 0.4, "weight": 2}
        task, _ = prepared([paths[0], entry], validation=listed, test=corpus)
        datasets = [*map(task.dataset, ["train", "validation", "test"]), task.read(corpus)]
        return list(map(samples, datasets))

    whole = joined(paths, "whole.txt")
    assert splits("data", [paths[0], "data/part-[12].txt"]) == splits(whole, whole)


def test_a_split_with_no_text_is_refused():
    write_shards(Path("data"), lines=0)
    with pytest.raises(ds.InputError, match="data: the shards hold no text"):
        train("run", "data")


def test_a_split_whose_rows_were_all_dropped_says_how(log, monkeypatch):
    write_shards(Path("data"))
    monkeypatch.setattr(Numbers, "sequences", lambda *given: given[3].update(no_answer=2) or [])
    with pytest.raises(ds.InputError, match=r"no text to predict \(no_answer: 6\)"):
        Numbers(log, train="data").dataset("train")


def test_a_folder_that_holds_the_validation_file_earns_a_warning(log, caplog):
    paths = write_shards(Path("data"))
    for corpus in ("data", paths):
        Numbers(log, train=corpus, validation=paths[1]).take_inventory()
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warning.endswith("data takes in what is also held out as data/part-1.txt: part-1.txt")


def test_a_shard_that_is_read_twice_earns_a_warning(log, caplog):
    write_numbers(Path("data"))
    Path("data/0001.txt.gz").write_bytes(gzip.compress(Path("data/0001.txt").read_bytes()))
    for corpus in ("data", ["data/*.txt", "data/*2.txt"], ["data/0000.txt"] * 2, "data/*.txt"):
        (task := Numbers(log, train=corpus)).take_inventory()
        assert len(task.dataset("train")) == len(task.dataset("train"))  # as a worker does again
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [warning.partition("each is read: ")[2] for warning in warnings] == [
        "0001.txt = 0001.txt.gz",
        "0002.txt = 0002.txt",
    ]


def test_a_resume_with_other_tokens_from_the_same_files_is_refused(monkeypatch):
    write_shards(Path("data"), count=1)
    train("run", "data", updates=1)
    encode = Vocabulary.encode
    with monkeypatch.context() as patch:
        patch.setattr("distsess.tasks.language_model.text_task.__version__", "next")
        patch.setattr(Vocabulary, "encode", lambda *given: encode(*given)[::-1])
        with pytest.raises(ds.InputError, match=r"checksum of train: .*\n  The same files give"):
            train("run", "data")
    assert train("run", "data").spent.updates == 2


@pytest.mark.slow
def test_a_resume_goes_by_content_and_order():
    whole = train("whole", joined(write_shards(Path("data")), "whole.txt"), updates=4)
    train("run", shutil.copytree("data", "words"))  # which is also the vocabulary's format
    changes = {
        "added: z.txt": lambda: write(Path("other/z.txt"), ["the cat"]),
        "removed: part-1.txt": Path("other/part-1.txt").unlink,
        "changed: part-1.txt": lambda: write(Path("other/part-1.txt"), sentences(20, 9)),
        "in another order: a.txt, part-0.txt": lambda: shutil.move(
            "other/part-1.txt", "other/a.txt"
        ),
    }
    for expected, change in changes.items():
        shutil.copytree("data", "other")
        change()
        with pytest.raises(ds.InputError, match=f"shards of task.train {expected}\nPut these back"):
            train("run", "other", updates=4)
        shutil.rmtree("other")
    Path("data").rename("moved")
    Path("moved/README.md").write_text("About the data")
    assert train("run", "moved/*.txt", updates=4).weights_sha256 == whole.weights_sha256
    assert read_run("run").result.spent.updates == 4 and whole.weights_sha256


@pytest.mark.slow
def test_data_may_be_a_folder_and_the_last_one_wins(capfd):
    paths = write_shards(Path("data"))
    train("run", "data", validation=paths[0])

    def printed(command, *data):
        capfd.readouterr()
        app([command, "run", *(f"--data={path}" for path in data)], standalone_mode=False)
        return capfd.readouterr()

    for command in ("evaluate", "predict"):
        whole, folder = printed(command, joined(paths, "whole.txt")), printed(command, "data")
        assert whole.out == folder.out == printed(command, paths[0], "data/*.txt").out
        assert "data: 3 shards" in folder.err
    for data in ("data", "data/*.txt", paths[1]):
        with pytest.raises(ds.InputError, match="is the file to predict on"):
            app(["predict", "run", "--data", data, "--output", paths[1]], standalone_mode=False)


@pytest.mark.slow
def test_causal_lm_reads_every_format_alike(in_parallel):
    from distsess.tasks.causal_lm import CausalLM
    from tests.tasks.causal_lm.test_texts import LINES, save_model

    rows, model = [{"text": line, "id": 1} for line in LINES], save_model("model")
    pq.write_table(pa.Table.from_pylist(rows[:2]), "a.parquet")
    Path("b.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows[2:4])).encode()))
    pq.write_table(pa.table({"text": ["the cat", None]}), "bad.pq")

    def read(train):
        task = CausalLM(model=model, train=train)
        task.prepare()
        return samples(task.dataset("train"))

    whole = read(write(Path("whole.txt"), LINES))
    assert read(["*.parquet", "b.jsonl.gz", write(Path("c.txt"), LINES[4:])]) == whole
    with pytest.raises(ds.InputError, match=r"bad\.pq, row 2: "):
        read(["bad.pq", write(Path("d.txt"), LINES[:1])])


@pytest.mark.slow
def test_chats_are_packed_alike_from_any_format_and_keyed_by_library(in_parallel, monkeypatch):
    from distsess.tasks.causal_lm import CausalLM
    from tests.support.chat import chat, ragged_chats, save_chat_model, write_rows

    model = save_chat_model("model")
    for n, rows in enumerate([ragged_chats(6), [{"messages": chat("no answer")}], ragged_chats(4)]):
        Path(f"hive/part={n}").mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(rows), f"hive/part={n}/a.parquet")
        write_rows(Path(f"{n}.jsonl"), rows)

    def read(train):
        task = CausalLM(model=model, train=train, pack=True, sequence_length=200)
        task.prepare()
        dataset = task.dataset("train")
        return samples(dataset), dataset.counts, task.cache_key(train)

    _, counts, key = found = read("hive")
    assert read("*.jsonl") == found and (counts["chats"], counts["no_answer"]) == (11, 1)
    monkeypatch.setattr("tokenizers.__version__", "next")
    assert read("hive")[2] != key


@pytest.mark.cluster
def test_shards_on_s3_are_downloaded_only_to_be_read(
    server, proxy, log, cache, in_parallel, caplog
):
    caplog.set_level(logging.INFO, "distsess")

    def upload(folder, prefix):
        for path in Path(folder).iterdir():
            with server.files.open_output_stream(f"bucket/{prefix}/{path.name}") as stream:
                stream.write(path.read_bytes())

    def downloads():
        keys = sorted(request.key for request in proxy.log if request.kind == "GetObject")
        proxy.log.clear()
        return keys

    expected = write_numbers(Path("numbers"))
    Path("numbers/0003.txt").rename("numbers/0003 [a]#%3F.txt")
    for name in ("_SUCCESS", "0009.txt"):
        Path("numbers", name).touch()
    upload("numbers", "corpora/n")
    upload("numbers", "corpora/n-other")
    server.files.open_output_stream("bucket/corpora/n/sub_$folder$").close()
    assert samples(Numbers(log, train=proxy.uri("bucket/corpora/n")).dataset("train")) == expected
    assert len(downloads()) == 4 and not list(cache.glob("downloads/**/*.txt"))
    assert "5 shards" in caplog.text and SECRET not in caplog.text
    for entry, count in {"n/": 12, "*n/000%3F.txt": 9, "n/0001.txt": 3}.items():
        dataset = Numbers(log, train=proxy.uri(f"bucket/corpora/{entry}")).dataset("train")
        assert len(dataset) == count and not downloads()
    with pytest.raises(ds.InputError, match="no file matches"):
        Numbers(log, train=proxy.uri("bucket/corpora/n/*.pq")).dataset("train")

    write_shards(Path("data"))
    upload("data", "corpora/words")
    corpus = proxy.uri("bucket/corpora/words")
    train("run", corpus)
    downloads()
    train("run", corpus, updates=3)
    assert not downloads()
    train("run", "data", updates=4)
    write(Path("data/part-1.txt"), sentences(20, 9))
    upload("data", "corpora/words")
    with pytest.raises(ds.InputError, match=r"changed: part-1\.txt"):
        train("run", corpus, updates=5)
