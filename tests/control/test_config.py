import time

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import distsess as ds
from distsess.config import text as config_text
from distsess.config.durations import Duration
from distsess.config.text import flattened, parse_yaml, with_override


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        data = text if isinstance(text, bytes) else f"run_dir: r\n{text}".encode()
        (tmp_path / "c.yaml").write_bytes(data)
        return ds.Config.from_yaml(tmp_path / "c.yaml", overrides)

    return read


def test_numbers_are_numbers_everywhere_and_nothing_else_is(read):
    config = read(
        "task: {name: a, x: 1e-3, y: [2E5, -.5], z: 2:50:2, day: 2026-01-01, n: 010}\n"
        "optimizer: {lr: 1e-3, eps: 1e-8}\nstop: {max_samples: 1e6}",
        "task.deep.w=3e-4",
        "cluster.workers=[1, 4]",
    )
    assert config.task.arguments == {
        "x": 0.001,
        "y": [200000.0, -0.5],
        "z": "2:50:2",
        "day": "2026-01-01",
        "n": 10,
        "deep": {"w": 0.0003},
    }
    assert config.optimizer.arguments == {"eps": 1e-8}
    assert (config.stop.max_samples, config.cluster.workers) == (1_000_000, (1, 4))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(read, encoding):
    config = read("run_dir: café\r\nbatch:\r\n  size: 8\r\nstop:\r\n".encode(encoding))
    assert (config.run_dir, config.batch.size) == ("café", 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("validaton: {}", "validaton: unknown key; did you mean 'validation'"),
        ("batch: {sise: 3}", "batch.sise: unknown key; did you mean 'size'"),
        ("batch: {size: many}", "batch.size: expected a whole number"),
        ("batch: {size: [4, 8]}", "batch: .*epoch_size"),
        ("batch: {size: {5 samples: 3}}", "must start at 0"),
        ("batch: 32", "batch: expected a mapping"),
        ("stop: {max_epochs: yes}", "stop.max_epochs: expected a number"),
        ("stop: {max_time: 3 epochs}", "stop.max_time: expected wall time"),
        ("validation: {every: 3 minutes}", "validation.every: wall time would change"),
        ("validation: {every: 300}", "validation.every: expected an amount with a unit"),
        ("validation: {every: 3 updates, per_epoch: 2}", "not both"),
        ("checkpoint: {every: 0 updates}", "checkpoint.every: expected more than zero"),
        ("cluster: {workers: [3, 1]}", "cluster.workers: expected .min, max."),
        ("optimizer: {lr: .inf}", "optimizer.lr: expected a finite number"),
        ("optimizer: {schedule: {factor: 0.1}}", "optimizer.schedule: factor needs the type step"),
        ("optimizer: {schedule: {type: step, over: 2 epochs}}", "over needs the type linear"),
        ("task: {train: a}", "task.name: this key is required"),
        ("seed: 1\nseed: 2", "line 3: .*'seed' is given twice"),
        ("batch:\n\tsize: 3", "line 3: not valid YAML"),
        ("seed: !!python/object:os.system x", "line 2: not valid YAML"),
        ("seed: !!bool maybe", "not valid YAML"),
        ("seed: !!int [1]", "not valid YAML"),
        (r'seed: "\U99999999"', "not valid YAML"),
        ("seed: !!float 1" + ":1" * 200, "not valid YAML"),
        ("seed: 1\x1a", r"the character U\+001A at position 18"),
        ("stop: {max_time: 1e308 days}", "stop.max_time: expected less than the limit"),
        ("run_dir: caf\xe9".encode("latin-1"), "not UTF-8"),
        (b"", "expected keys such as run_dir"),
    ],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(ds.InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        "x: " + "[" * 50_000,
        "x: " + "a" * 2_000_000,
        "x: &x [*x]",
        "k0: &k0 [1, 1]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60)),
        "k0: &k0 1\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}]\n" for n in range(40)),
        f"x: &x {'a' * 1000}\ny: &y [{'*x,' * 40}]\nz: [{'*y,' * 40}]",
    ],
    ids=["deep", "long", "circular", "doubling", "deep by aliases", "long by aliases"],
)
def test_input_past_a_limit_is_refused_quickly(read, text):
    began = time.process_time()
    with pytest.raises(ds.InputError, match="limit"):
        read(text)
    assert time.process_time() - began < 2


def test_a_long_run_of_digits_is_read_in_linear_time():
    began = time.process_time()
    assert parse_yaml(text := "1" * 50_000 + " updates", "text") == text
    assert time.process_time() - began < 2


def test_the_limits_are_met_exactly(read, monkeypatch):
    monkeypatch.setattr(config_text, "MAX_VALUES", 100)
    for within in ("[" * 32 + "]" * 32, "[" + "1," * 99 + "]"):
        parse_yaml(within, "text")
        with pytest.raises(ds.InputError, match="limit"):
            parse_yaml(f"[{within}]", "text")
    monkeypatch.setattr(config_text, "MAX_BYTES", 100)
    parse_yaml(f"[&x {'é' * 25}, *x]", "text")
    with pytest.raises(ds.InputError, match="expands to more than the limit of 100 bytes"):
        parse_yaml(f"[&x {'é' * 25}, *x, a]", "text")
    with pytest.raises(ds.InputError, match="limit of 32 levels"):
        read("", "task" + ".a" * 32 + "=1")


def test_a_section_by_itself_refuses_as_the_whole_does():
    with pytest.raises(ds.InputError, match=r"^schedule\.floor: expected less than or equal to 1"):
        ds.OptimizerConfig(schedule={"floor": 2})


def test_a_long_list_of_faults_is_cut_short():
    with pytest.raises(ds.InputError) as refusal:
        ds.Config(run_dir="r", validation={"monitor": [1] * 1000})
    assert len(str(refusal.value).splitlines()) == 50


def test_the_recorded_configuration_reads_back_and_holds_no_secret(monkeypatch):
    monkeypatch.setenv("MY_API_TOKEN", "opensesame")
    config = ds.Config(
        run_dir="s3://id:se/cret@bucket/run?region=x",
        task={"name": "a", "password": "p", "eos_token": "</s>", "url": "http://h/opensesame"},
        validation=ds.ValidationConfig(every="2 epochs"),
        tracking={"uri": "https://me:secret@host/?access_token=secret"},
    )
    recorded = config.recorded()
    assert recorded["run_dir"] == "s3://bucket/run?region=x"
    assert recorded["tracking"]["uri"] == "https://host/?access_token=***"
    assert recorded["task"] == {
        "name": "a",
        "password": "***",
        "eos_token": "</s>",
        "url": "http://h/***",
    }
    assert ds.Config(**recorded).recorded() == recorded


@pytest.mark.slow
@given(st.integers(0, 10**12), st.sampled_from(["updates", "samples", "epochs", "seconds"]))
def test_durations_read_back(amount, unit):
    assert Duration.parse(str(Duration(amount, unit))) == Duration(amount, unit)


@pytest.mark.slow
@given(
    st.from_regex(r"[019]{1,15}(\.[09]{1,2})?(e-?[019]{1,2})?", fullmatch=True)
    | st.text("019_.e-+ ", max_size=8),
    st.sampled_from(["update", " Epochs", " days ", "seconds", " minute", "s"]),
)
def test_any_duration_is_refused_or_recorded_as_itself(amount, unit):
    try:
        recorded = str(Duration.parse(amount + unit))
    except ValueError as error:
        assert str(error).startswith("expected")
    else:
        assert str(Duration.parse(recorded)) == recorded


scalars = (
    st.integers() | st.floats(allow_nan=False) | st.booleans() | st.text("abc xyz", min_size=1)
)


@pytest.mark.slow
@given(st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(st.text("abc"), v)))
def test_yaml_reads_back(value):
    assert parse_yaml(yaml.safe_dump(value), "text") == value


@given(st.text("ab1e.-:[]{}&*!,? \n'"))
def test_any_text_is_parsed_or_refused(text):
    try:
        first = parse_yaml(text, "text")
    except ds.InputError as error:
        assert str(error).startswith("text")
    else:
        assert parse_yaml(text.encode(), "text") == first


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=4), scalars)
def test_an_override_changes_its_own_key_or_is_refused(path, value):
    def written():
        return {"a": {"a": 0, "b": {"c": "x"}}, "b": 1}

    data, key = written(), ".".join(path)
    override, before = f"{key}={yaml.safe_dump(value)}", flattened(data)
    if any(key.startswith(f"{leaf}.") for leaf in before):
        with pytest.raises(ds.InputError, match="is a value, not a section"):
            with_override(data, override)
    else:
        others = {at: old for at, old in before.items() if not f"{at}.".startswith(f"{key}.")}
        assert flattened(with_override(data, override)) == others | {key: value}
    assert data == written()


@given(
    st.lists(st.sampled_from(["a", "b", "ab", ""]), min_size=1, max_size=2),
    st.sampled_from(["=", " =", "= ", ""]),
    st.sampled_from([("1", 1), ("a=b", "a=b"), ("[a]", ["a"]), ("", None), ("[", ds.InputError)]),
)
def test_any_override_is_applied_or_refused(path, equals, written):
    (text, value), key = written, ".".join(path)
    if all(path) and equals and value is not ds.InputError:
        assert flattened(with_override({}, key + equals + text)) == {key: value}
    else:
        with pytest.raises(ds.InputError, match=r"expected KEY=VALUE|not valid YAML"):
            with_override({}, key + (equals and equals + text))
