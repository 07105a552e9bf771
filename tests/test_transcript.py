import io
import sys

import cloudpickle

from distsess.control.events import Started
from distsess.tracking.console import Console
from distsess.tracking.transcript import HEAD_BYTES, TAIL_BYTES, Transcript
from tests.support.clocked import Script


def lines_of(transcript):
    """Without their times."""
    return [line[16:] for line in transcript.read().decode().splitlines()]


def test_a_flood_keeps_its_beginning_and_its_end():
    transcript = Transcript()
    for number in range(30_000):
        transcript.add(f"größe {number}")
        if number in (10, 4000, 29_990):
            transcript.read()
    log = transcript.read()
    assert HEAD_BYTES + TAIL_BYTES - 200 < len(log) < HEAD_BYTES + TAIL_BYTES + 200
    head, gap = log.decode().split("[")
    count, tail = gap.split(" lines are left out]\n")
    first, last = ([int(line.split()[-1]) for line in end.splitlines()] for end in (head, tail))
    assert first == list(range(len(first)))
    assert last == list(range(len(first) + int(count.replace(",", "")), 30_000))


def test_prints_are_copied_as_a_terminal_leaves_them_and_without_secrets(capsys, monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", "s3cr3t-value")
    transcript = Transcript()
    transcript.tap()
    print("split s3cr3t", end="")
    print("\x1b[31mred\x1b[0m", file=sys.stderr)
    transcript.read()
    print("-value")
    print("10%\r20%", end="\r")
    print("100%")
    for _ in range(20_000):
        print("s3cr3t-value ", end="")
    print()
    sys.stdout.write("s3cr3t-value " * 20_000 + "end\n")
    transcript.untap()
    print("afterwards")
    *short, endless, long = lines_of(transcript)
    assert short == ["red", "split ***", "100%"]
    assert len(endless) < 17_000 > len(long)
    assert (set(endless.split()), set(long.split())) == ({"***", "[...]"}, {"***", "[...]", "end"})
    assert "split s3cr3t-value\n" in capsys.readouterr().out
    assert "write" not in vars(sys.stdout)


def test_a_callback_that_holds_a_stream_can_still_be_pickled(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := sys.__stderr__)
    with Console():
        assert cloudpickle.loads(cloudpickle.dumps(stream)) is stream


def test_on_a_terminal_the_log_has_each_line_once_and_no_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    script = Script()
    with Console() as console:
        console.show(Started(1, 0, script.spent, 0.1, 0, 2, "cpu", 9, 0))
        console.show(script.summary())
        print("under the bar", file=sys.stderr)
        console.show(script.summary())
    assert "samples/s" in terminal.getvalue()
    assert lines_of(console.transcript) == [
        "Training 9 parameters on 2 workers (cpu)",
        "under the bar",
    ]


def test_a_secret_of_several_lines_is_hidden(monkeypatch, capsys):
    monkeypatch.setenv("DB_PASSWORD", secret := "first-half\nsecond-half")
    (transcript := Transcript()).tap()
    print("it is", secret)
    transcript.untap()
    assert transcript.read().endswith(b" it is ***\n")
