import pyarrow as pa
import pytest

from distsess.formats.cells import mostly_numbers


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["-"] * 40 + [f"{n}.5" for n in range(20)], True),
        (["none"] * 40 + ["1", "2"], False),
        ([f"{day}.12.2024" for day in range(1, 30)], False),
    ],
)
def test_what_a_column_is_meant_as(cells, expected):
    assert mostly_numbers(pa.array(cells)) is expected
