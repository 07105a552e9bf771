import pytest
from hypothesis import given
from hypothesis import strategies as st

from distsess.errors import InputError
from distsess.formats.vocabulary import Vocabulary, frequent_words, read_vocabulary
from tests.support.tables import SEEDED, mistyped
from tests.support.text import write

COUNTS = {"a": 5, "b": 1, "c": 3, "d": 2, "e": 4}


def from_file(tmp_path, lines, format):
    members = read_vocabulary(write(tmp_path / "words.txt", lines), format, "utf-8")
    return Vocabulary.fit(members, COUNTS)


def classes_of(vocabulary):
    """Each ordinary class as its words with their probabilities, in the order of the classes."""
    classes = [{} for _ in range(vocabulary.class_count)]
    for word, number in vocabulary.ids.items():
        classes[vocabulary.classes[number]][word] = pytest.approx(vocabulary.probabilities[number])
    return [words for words in classes if not next(iter(words)).startswith("<")]


@pytest.mark.parametrize(("max_size", "min_count"), [(3, 1), (None, 3), (4, 3)])
def test_limits_keep_the_most_frequent_words(max_size, min_count):
    vocabulary = Vocabulary.fit(frequent_words(COUNTS, max_size, min_count, None), COUNTS)
    assert dict(zip(vocabulary.words, vocabulary.counts, strict=True)) == {
        **{"a": 5, "e": 4, "c": 3},
        **{"<unk>": 3, "<s>": 0, "</s>": 0},
    }
    assert vocabulary.counts == sorted(vocabulary.counts, reverse=True)


def test_markers_are_added_only_where_missing():
    vocabulary = Vocabulary.fit(frequent_words(COUNTS, None, 1, None), COUNTS)
    for sentence in ("a zebra", "<s> a zebra", "a <unk> </s>", "<s> a zebra </s>"):
        words = [vocabulary.words[number] for number in vocabulary.encode(sentence)]
        assert words == ["<s>", "a", "<unk>", "</s>"]


def test_classes_are_dealt_in_turn_from_the_rarest_word():
    vocabulary = Vocabulary.fit(frequent_words(COUNTS, None, 1, 2), COUNTS)
    assert classes_of(vocabulary) == [
        {"a": 5 / 9, "b": 1 / 9, "c": 3 / 9},
        {"d": 1 / 3, "e": 2 / 3},
    ]


def test_a_words_file_is_the_shortlist(tmp_path):
    vocabulary = from_file(tmp_path, ["b", "", "<unk>", "unseen", " a "], "words")
    assert classes_of(vocabulary) == [{"a": 1}, {"b": 1}, {"unseen": 1}]
    assert (len(vocabulary), vocabulary.counts[vocabulary.ids["<unk>"]]) == (6, 9)


def test_a_classes_file_takes_probabilities_from_the_counts(tmp_path):
    vocabulary = from_file(tmp_path, ["x 7", "y 7", "a 0", "c\t00", "z 0"], "classes")
    assert classes_of(vocabulary) == [{"a": 5 / 8, "c": 3 / 8, "z": 0}, {"x": 0.5, "y": 0.5}]
    # The classes are {a, c, z}, <unk> and three that never occur; each count gains one.
    assert vocabulary.class_priors() == pytest.approx([9 / 20, 8 / 20, 1 / 20, 1 / 20, 1 / 20])


def test_srilm_probabilities_are_rescaled(tmp_path):
    vocabulary = from_file(tmp_path, ["ONE 0.1 a", "TWO 0.5 b", "ONE 3e-1 c"], "srilm-classes")
    assert classes_of(vocabulary) == [{"a": 0.25, "c": 0.75}, {"b": 1}]


@pytest.mark.parametrize(
    ("format", "lines", "message"),
    [
        ("words", ["a", "", "a"], "line 3: 'a' is already on line 1"),
        ("words", ["a", "b 1"], "line 2: found 2 field.*task.vocabulary.format"),
        ("words", ["", " "], "lists no words"),
        ("classes", ["a 1", "b"], "line 2: found 1 field"),
        ("classes", ["a 1", "a 2"], "line 2: 'a' is already"),
        ("classes", ["a noun"], "line 1: expected a whole number"),
        ("srilm-classes", ["C a"], "line 1: found 2 field"),
        ("srilm-classes", ["C 0,5 a"], "line 1: expected a number"),
        ("srilm-classes", ["C -1 a"], "line 1: expected a number"),
        ("srilm-classes", ["C nan a"], "line 1: expected a number"),
    ],
)
def test_a_bad_line_is_named(tmp_path, format, lines, message):
    with pytest.raises(InputError, match=message):
        from_file(tmp_path, lines, format)


LINE = {"words": "{0}", "classes": "{0}\t{1}", "srilm-classes": " C{1} {2} {0}"}
ENTRIES = st.dictionaries(
    st.sampled_from("abcde"), st.tuples(st.integers(0, 2), st.integers(1, 9)), min_size=1
)


@SEEDED
@given(st.sampled_from(list(LINE)), ENTRIES)
def test_what_is_listed_comes_back(tmp_path, format, entries):
    lines = [LINE[format].format(word, *entry) for word, entry in entries.items()]
    expected = {}
    for word, (group, share) in entries.items():
        shares = expected.setdefault(word if format == "words" else group, {})
        shares[word] = share if format == "srilm-classes" else COUNTS[word]
    found = classes_of(from_file(tmp_path, lines, format))
    assert len(found) == len(expected)
    for shares in expected.values():
        assert {word: share / sum(shares.values()) for word, share in shares.items()} in found


SLIPS = ["a", "<unk>", "</s>", "0", "1", "-", ".5", "e999", " ", "\n"]


@SEEDED
@given(st.sampled_from(list(LINE)), ENTRIES, st.data())
def test_any_text_gives_distributions_or_is_refused(tmp_path, format, entries, data):
    text = "\n".join(LINE[format].format(word, *entry) for word, entry in entries.items())
    try:
        vocabulary = from_file(tmp_path, [data.draw(mistyped(st.just(text), SLIPS))], format)
    except InputError as error:
        assert "words.txt" in str(error)
    else:
        assert sum(vocabulary.probabilities) == pytest.approx(vocabulary.class_count)
