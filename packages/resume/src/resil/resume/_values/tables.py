"""pandas' tables, in which many a script keeps its log. Their insides are C objects."""

from __future__ import annotations

import sys
from typing import Any

_MOST_COMPARED_CELLS = 10_000


def is_table(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def sign_of(table: Any) -> object:
    is_compared = table.size <= _MOST_COMPARED_CELLS
    return table.shape, table.to_csv() if is_compared else None


def plain_form(table: Any) -> dict[str, Any]:
    frame = table.to_frame() if table.ndim == 1 else table
    name = {"name": table.name} if table.ndim == 1 else {}
    return {"frame": frame.to_dict("tight"), "dtypes": list(map(str, frame.dtypes)), **name}


def restored(saved: dict[str, Any], present: Any) -> Any:
    frame = sys.modules["pandas"].DataFrame.from_dict(saved["frame"], "tight")
    table = frame.astype(dict(zip(frame.columns, saved["dtypes"], strict=True)))
    table = table.iloc[:, 0].rename(saved["name"]) if "name" in saved else table
    if present is None:
        return table
    present.__init__(table)
    return present
