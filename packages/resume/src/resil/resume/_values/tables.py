"""The tables of pandas and Arrow, and PIL's images. Their insides are C objects."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from resil.resume._values.definitions import module_of


def is_table(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and issubclass(type(value), pandas.DataFrame | pandas.Series)


def is_arrow_data_set(kind: type) -> bool:
    """A stream of `datasets` has a `state_dict` that only its loader may call."""
    return module_of(kind).startswith("datasets.")


def is_constant_class(kind: type) -> bool:
    """An image counts as one. `hidden` sees it if the script draws on one that the set-up made."""
    module, names = module_of(kind), {base.__name__ for base in kind.__mro__}
    is_of_pandas = module.startswith("pandas") and bool(names & _CONSTANTS_OF_PANDAS)
    is_an_image = module.startswith("PIL.") and "Image" in names
    return is_of_pandas or is_an_image or module.startswith(("pyarrow.lib", "datasets.table"))


_CONSTANTS_OF_PANDAS = {
    "Index",
    "ExtensionDtype",
    "NAType",
    "NaTType",
    "Period",
    "Interval",
    "BaseOffset",
}


def columns_of(table: Any) -> list[Any]:
    frame = table.to_frame() if table.ndim == 1 else table
    return [column for _, column in frame.items()]


def plain_form(table: Any) -> dict[str, Any]:
    return {
        "index": table.index,
        "labels": table.name if table.ndim == 1 else table.columns,
        "columns": [_values_of(column) for column in columns_of(table)],
        "is_series": table.ndim == 1,
        "attrs": dict(table.attrs),
    }


def restored(saved: dict[str, Any], present: Any) -> Any:
    pandas = sys.modules["pandas"]
    if "frame" in saved:  # Version 1 went by rows.
        frame = pandas.DataFrame.from_dict(saved["frame"], "tight")
        table = frame.astype(dict(zip(frame.columns, saved["dtypes"], strict=True)))
        table = table.iloc[:, 0].rename(saved["name"]) if "name" in saved else table
    else:
        columns = dict(enumerate(_series(*column) for column in saved["columns"]))
        table = pandas.DataFrame(columns, pandas.RangeIndex(len(saved["index"])))
        table.index = saved["index"]
        if saved["is_series"]:
            table = table[0].rename(saved["labels"])
        else:
            table.columns = saved["labels"]
    if present is not None:
        present.__init__(table)
        table = present
    table.attrs = saved.get("attrs", {})
    return table


def recipe_for(value: Any) -> tuple[str, list[Any]] | None:
    kind = type(value)
    if not is_constant_class(kind) and not module_of(kind).startswith("pandas"):
        return None
    match module_of(kind).partition(".")[0], kind.__name__:
        case "pandas", "RangeIndex":
            return "range index", [value.start, value.stop, value.step, value.name]
        case "pandas", "MultiIndex":
            return "multi index", [list(value), list(value.names)]
        case (
            "pandas",
            "Index"
            | "DatetimeIndex"
            | "TimedeltaIndex"
            | "CategoricalIndex"
            | "IntervalIndex"
            | "PeriodIndex",
        ):
            return "index", [*_values_of(value), value.name]
        case "pandas", "Timestamp":
            return "timestamp", [value.asm8, value.tz]
        case "pandas", "Timedelta":
            return "pandas", ["Timedelta", value.asm8]
        case "pandas", "Interval":
            return "pandas", ["Interval", value.left, value.right, value.closed]
        case "pandas", "Period":
            return "pandas", ["Period", str(value), value.freqstr]
        case "pandas", "NAType" | "NaTType":
            return "missing", [kind.__name__ == "NaTType"]
        case "datasets", "InMemoryTable":
            return "data set's table", [value.table]
        case "pyarrow", "Table":
            return "arrow table", [_as_stream(value)]
        case "pyarrow", _ if isinstance(value, sys.modules["pyarrow"].DataType):
            return "arrow type", [
                _as_stream(sys.modules["pyarrow"].schema({"": value}).empty_table())
            ]
        case "PIL", _:
            return "image", [value.mode, value.size, value.tobytes(), value.getpalette()]
    return None


def arrow_memory(value: Any) -> object:
    """Return what is equal for two tables of `datasets` that have the same rows in one memory."""
    if module_of(type(value)) != "datasets.table" or not hasattr(value, "table"):
        return None
    chunks = (chunk for column in value.table.columns for chunk in column.chunks)
    places = ((c.offset, len(c), *(b and b.address for b in c.buffers())) for c in chunks)
    return type(value), *value.table.column_names, *places


def _values_of(column: Any) -> list[Any]:
    """Return the values, their type, and what else a type of pandas' own needs."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        values = np.asarray(column)
        return [values.tolist() if dtype.kind == "O" else values.copy(), str(dtype), None]
    is_categorical = dtype.name == "category"
    return [list(column), str(dtype), [dtype.categories, dtype.ordered] if is_categorical else None]


def _series(values: Any, dtype: str, categories: Any) -> Any:
    pandas = sys.modules["pandas"]
    return pandas.Series(
        values, dtype=pandas.CategoricalDtype(*categories) if categories else dtype
    )


def _as_stream(table: Any) -> torch.Tensor:
    arrow = sys.modules["pyarrow"]
    sink = arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return torch.frombuffer(bytearray(sink.getvalue()), dtype=torch.uint8)


def _from_stream(stream: torch.Tensor) -> Any:
    return sys.modules["pyarrow"].ipc.open_stream(stream.numpy().tobytes()).read_all()


def _image(mode: str, size: tuple[int, int], data: bytes, palette: Any) -> Any:
    image = sys.modules["PIL.Image"].frombytes(mode, size, data)
    if palette:
        image.putpalette(palette)
    return image


def _value_of_pandas(name: str, *arguments: Any) -> Any:
    pandas = sys.modules["pandas"]
    classes = {kind.__name__: kind for kind in (pandas.Timedelta, pandas.Interval, pandas.Period)}
    return classes[name](*arguments)


def _timestamp(moment: Any, zone: Any) -> Any:
    stamp = sys.modules["pandas"].Timestamp(moment)
    return stamp.tz_localize("UTC").tz_convert(zone) if zone else stamp


MAKERS: dict[str, Callable[..., Any]] = {
    "range index": lambda start, stop, step, name: sys.modules["pandas"].RangeIndex(
        start, stop, step, name=name
    ),
    "multi index": lambda rows, names: sys.modules["pandas"].MultiIndex.from_tuples(
        rows, names=names
    ),
    "index": lambda values, dtype, categories, name: sys.modules["pandas"].Index(
        _series(values, dtype, categories), name=name
    ),
    "timestamp": _timestamp,
    "pandas": _value_of_pandas,
    "missing": lambda is_time: getattr(sys.modules["pandas"], "NaT" if is_time else "NA"),
    "data set's table": lambda table: sys.modules["datasets.table"].InMemoryTable(table),
    "arrow table": _from_stream,
    "arrow type": lambda stream: _from_stream(stream).schema[0].type,
    "image": _image,
}
