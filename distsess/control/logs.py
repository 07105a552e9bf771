"""Turns what a callback logs into JSON data for the history, or says why it cannot.

A library's types are looked up only if it is imported already, since a value of one proves that.
"""

import base64
import io
import json
import math
import numbers
import re
import sys
from collections.abc import Mapping
from datetime import date
from typing import Any

from distsess.control.events import Event, Log, Logged, LogKind
from distsess.control.sums import unwrapped
from distsess.errors import InputError, shortened

MAX_NAME = 100
MAX_BYTES = 4_000_000
MAX_PIXELS = 25_000_000
RESERVED = (
    *("candidate", "epoch", "monitor", "optimizer", "speed", "system", "test", "time_share"),
    *("train", "validation", "window", "workers"),
)
"""The sections of our own metrics, and of MLflow's."""
_PART = re.compile(r"\w([\w .-]*\w)?", re.ASCII)
_CHANNELS = (1, 3, 4)


def logged(request: Log, cause: Event) -> Logged:
    """`request` as an event at the place of its cause. It shares nothing with the value."""
    try:
        _check_name(request.name)
        kind, value = _content(request.value)
    except InputError as error:
        raise InputError(f"ds.Log({shortened(repr(request.name))}): {error}") from None
    at = cause.epoch, cause.update, cause.spent, cause.learning_rate
    return Logged(*at, request.name, kind, value)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not all(map(_PART.fullmatch, name.split("/"))):
        raise InputError(
            "a name is words of ASCII letters, digits and _, joined by spaces, dots or dashes, "
            "with / between its sections"
        )
    if len(name) > MAX_NAME:
        raise InputError(f"the name is longer than the limit of {MAX_NAME} characters")
    if (section := name.partition("/")[0]).lower() in RESERVED:
        raise InputError(f"{section!r} is a section of the run's own metrics; choose another")


def _content(value: Any) -> tuple[LogKind, Any]:
    value = unwrapped(value)
    if isinstance(value, numbers.Real):
        try:
            return "number", float(value)
        except OverflowError:
            raise InputError("the number is too large for a float") from None
    if isinstance(value, str):
        _check_size("text", len((text := _text(value)).encode()))
        return "text", text
    if isinstance(value, Mapping | list | tuple) or _is(value, "pandas.DataFrame"):
        _check_size("table", len(json.dumps(table := _table(value), ensure_ascii=False).encode()))
        return "table", table
    _check_size("image", len(png := _png(value)))
    return "image", base64.b64encode(png).decode()


def _check_size(what: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"the {what} takes {size:,} bytes; the limit is {MAX_BYTES:,}")


def _is(value: object, path: str) -> bool:
    module, _, name = path.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _text(value: str) -> str:
    """A lone surrogate, which decoding can leave behind, has no UTF-8."""
    return value.encode(errors="replace").decode()


def _table(value: Any) -> dict[str, list[Any]]:
    if _is(value, "pandas.DataFrame"):
        if any(value.index.names) or value.index.dtype.kind != "i":  # more than row numbers
            value = value.reset_index(allow_duplicates=True)
    elif not isinstance(value, Mapping):
        if not all(isinstance(row, Mapping) for row in value):
            raise InputError(
                "a list must hold a dict for each row; for one column, give {name: list}"
            )
        names = dict.fromkeys(name for row in value for name in row)
        value = {name: [row.get(name) for row in value] for name in names}
    table: dict[str, list[Any]] = {}
    for key, column in value.items():
        name, cells = _text(str(key)), column.tolist() if hasattr(column, "tolist") else column
        if name in table:
            raise InputError(f"two columns are named {shortened(name)!r}")
        if not isinstance(cells, list | tuple | range):
            raise InputError(
                f"a dict must hold a list for each column, and {shortened(name)!r} is a "
                f"{type(cells).__name__}; for several numbers, return a list of ds.Log"
            )
        table[name] = [_cell(cell) for cell in cells]
    if len(lengths := sorted({len(cells) for cells in table.values()})) > 1:
        raise InputError(f"the columns differ in length, from {lengths[0]} to {lengths[-1]}")
    return table


def _cell(value: Any) -> Any:
    if value is None or _is(value, "pandas.api.typing.NAType"):
        return None
    if isinstance(value, date):
        return value.isoformat() if value == value else None  # pandas' missing time is a date too
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, int):
        return value if abs(value) < 2**63 else str(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, list | tuple):
        return [_cell(item) for item in value]
    raise InputError(f"a cell holds a {type(value).__name__}, not a number, text, date or list")


def _png(value: Any) -> bytes:
    file = io.BytesIO()
    if _is(value, "matplotlib.figure.Figure"):
        _check_pixels(*map(int, value.bbox.size))
        value.savefig(file, format="png", dpi="figure")
        return file.getvalue()
    if _is(value, "numpy.ndarray") or _is(value, "torch.Tensor"):
        value = _image_of(value)
    if not _is(value, "PIL.Image.Image"):
        raise InputError(f"expected a number, text, table or image, not a {type(value).__name__}")
    _check_pixels(*value.size)
    if value.mode not in ("L", "RGB", "RGBA"):
        value = value.convert("RGBA")
    value.save(file, format="png")
    return file.getvalue()


def _check_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(
            f"the image is {width:,} by {height:,}; it may have 1 to {MAX_PIXELS:,} pixels"
        )


def _image_of(array: Any) -> Any:
    """Where both layouts fit, the channels are where the array's library usually has them."""
    import numpy as np
    from PIL import Image

    shape, axes = tuple(array.shape), (2, 0) if isinstance(array, np.ndarray) else (0, 2)
    if not isinstance(array, np.ndarray):
        array = array.detach().cpu().to_dense()
        array = (array.float() if array.is_floating_point() else array).numpy()
    if array.ndim == 3 and (fitting := [axis for axis in axes if shape[axis] in _CHANNELS]):
        array = np.moveaxis(array, fitting[0], 2)
        array = array[..., 0] if array.shape[2] == 1 else array
    elif array.ndim != 2:
        raise InputError(
            f"an array of shape {shape} is neither a number nor an image, which has a height, "
            "a width and perhaps 1, 3 or 4 channels"
        )
    _check_pixels(array.shape[1], array.shape[0])
    if array.dtype.kind in "bf":
        array = np.rint(255 * np.nan_to_num(array.astype(np.float32)).clip(0, 1))
    elif array.dtype.kind not in "iu" or array.min() < 0 or array.max() > 255:
        raise InputError("an image holds floats from 0 to 1, or whole numbers from 0 to 255")
    return Image.fromarray(array.astype(np.uint8))
