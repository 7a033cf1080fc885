"""The file that `numapin rank --usage` reads: zones and a workload, with no cluster behind them."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PlainValidator

from numapin.documents import read_documents, source_name
from numapin.errors import InputError
from numapin.quantity import parse_bytes, parse_millis
from numapin.scheduling import WorkloadStats, ZoneStats
from numapin.scheduling.stats import check_figure
from numapin.text import quoted
from numapin.validation import validated

_NUMBER = re.compile(r"[0-9]{1,30}\.?[0-9]{0,30}(?:[eE][+-]?[0-9]{1,2})?")


def _number_or(parse_quantity: Callable[[str], float]) -> PlainValidator:
    def read(value: object) -> object:
        if value is None:
            raise InputError("it is empty; give a number or a quantity")
        figure = value
        if isinstance(value, str):
            figure = float(value) if _NUMBER.fullmatch(value) else parse_quantity(value)
        check_figure("it", figure)
        return figure

    return PlainValidator(read)


_Cores = Annotated[float, _number_or(lambda text: parse_millis(text) / 1000)]
_Bytes = Annotated[float, _number_or(parse_bytes)]


class _Figures(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    cpu: _Cores = 0
    maxcpu: _Cores = 0
    mem: _Bytes = 0
    maxmem: _Bytes = 0


class _Zone(_Figures):
    name: str = Field(min_length=1)
    maxcpu: _Cores
    maxmem: _Bytes


class _UsageFile(BaseModel):
    zones: list[_Zone]
    workload: _Figures


def read_usage(path: Path) -> tuple[list[ZoneStats], WorkloadStats]:
    documents, source = read_documents(path), source_name(path)
    if len(documents) != 1:
        raise InputError(f'{source} has {len(documents)} documents; it should have one, with "zones" and "workload"')
    usage = validated(_UsageFile, documents[0], source)
    for name, count in Counter(zone.name for zone in usage.zones).items():
        if count > 1:
            raise InputError(f"{source}: zones: {count} are named {quoted(name)}; give each its own name")
    return [ZoneStats(**dict(zone)) for zone in usage.zones], WorkloadStats(**dict(usage.workload))
