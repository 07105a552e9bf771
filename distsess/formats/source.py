"""A table file, and the options that say how to read it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_serializer, model_validator

from distsess.config.sections import Count, Natural, Section
from distsess.formats.columns import MAX_SPARSE_WIDTH, folded
from distsess.formats.lines import Encoding, read_lines

MAX_NAME = 10_000
"""The characters of a name or path in a task's arguments."""

Format = Literal["csv", "parquet", "hdf5", "numpy", "libsvm", "cntk_text", "cntk_binary", "dssm"]
Name = Annotated[
    str,
    Field(max_length=MAX_NAME),
    BeforeValidator(lambda name: str(name) if type(name) is int else name),
]
"""A column or stream. Columns with no header are named by number, which YAML does not quote."""


class Reader(Section):
    format: Format | None = None
    """Null goes by the extension, or else by the first line."""
    rename: dict[Name, Name] = Field(default_factory=dict)
    """New names for the file's columns or streams. Other options use the new names."""
    dimensions: dict[Name, Annotated[Count, Field(le=MAX_SPARSE_WIDTH)]] = Field(
        default_factory=dict
    )
    """The widths of CNTK text streams and of sparse streams, where inferring them will not do."""
    encoding: Encoding = "utf-8"
    """Of a text file."""
    delimiter: Annotated[str, Field(pattern='^[^"\r\n]$')] | None = None
    """Between the cells of a CSV file. Null finds a comma, semicolon, tab or bar."""
    quotes: bool | None = None
    """Whether quotation marks enclose a CSV file's cells, or are ordinary text. Null finds out."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a CSV file. Null finds it."""
    header: bool | list[Name] | None = None
    """Whether a CSV file has a header, or the names for one that has none. Null finds out."""
    skip_lines: Natural | None = None
    """Lines above a CSV file's table. Null skips what looks like a title."""
    missing: list[Name] = Field(default=["NA", "N/A", "#N/A", "NaN", "null", "?"])
    """Cells of a CSV file that, like empty ones, stand for a missing value. Case is ignored."""
    dtype: Literal["float32", "float64"] = "float32"
    """The reals of a `cntk_binary` or `dssm` file, which does not record it."""
    minibatch: Natural = 0
    """Refuse a `cntk_binary` file whose first block has another number of rows. 0 takes any."""


class Source(Reader):
    path: Annotated[str, Field(min_length=1, max_length=MAX_NAME)]
    """A file or `s3://` URI. Any key of `reader` may stand beside it, for this file alone."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_path(cls, data: Any) -> Any:
        return {"path": str(data)} if isinstance(data, str | Path) else data

    @model_serializer
    def _own_keys(self) -> dict[str, Any]:
        """A default that was written out would overrule `reader`."""
        return {key: value for key, value in self if key in self.model_fields_set}

    def over(self, reader: Reader) -> Self:
        """This file's own options, with the rest from `reader`."""
        return self.model_validate(reader.model_dump() | self.model_dump())

    def lines(self) -> Iterator[str]:
        keys = "reader.encoding (such as cp1252) or reader.format"
        return read_lines(self.path, self.encoding, f"save it as {self.encoding}, or set {keys}")

    def dimension(self, stored: str) -> int | None:
        """The width that was given for the stream that the file calls `stored`."""
        renames = {folded(old): new for old, new in self.rename.items()}
        widths = {folded(name): width for name, width in self.dimensions.items()}
        return widths.get(folded(renames.get(folded(stored), stored)))
