"""Checks stored structures. Authentication does not make them safe: a claimant in a dispute brings their own key."""

from collections.abc import Sequence
from itertools import chain
from types import UnionType
from typing import Any, NamedTuple, get_args

from srdw_fast.errors import InputError

COUNT = range(1 << 56)  # still far from 64 bits when counted in bytes


class Fields(NamedTuple):
    """A map with named fields. Others are passed over."""

    required: dict[str, Any]
    optional: dict[str, Any]


def fits(value: Any, schema: Any) -> bool:
    """A schema is types, a range, `Fields`, a tuple for a row, `[item]` for a list, or `{key: item}` for a map."""
    return _all_fit([value], schema)


def _all_fit(values: Sequence[Any], schema: Any) -> bool:
    """Goes column by column, so that a long list costs hardly more Python than a short one."""
    kinds = set(map(type, values))
    if not values:
        return True
    match schema:
        case type():
            return kinds == {schema}
        case UnionType():
            return kinds <= set(get_args(schema))
        case range():
            return kinds == {int} and min(values) in schema and max(values) in schema
        case Fields(required, optional):
            whole = kinds == {dict} and all(required.keys() <= one.keys() for one in values)
            fields = (required | optional).items()
            return whole and all(_all_fit([one[name] for one in values if name in one], item) for name, item in fields)
        case tuple():
            whole = kinds == {list} and set(map(len, values)) == {len(schema)}
            return whole and all(map(_all_fit, zip(*values, strict=True), schema))
        case [item]:
            return kinds == {list} and _all_fit([*chain(*values)], item)
    ((key, item),) = schema.items()
    return kinds == {dict} and _all_fit([*chain(*values)], key) and _all_fit([*chain(*map(dict.values, values))], item)


def insist(holds: object, what: str) -> None:
    if not holds:
        raise InputError(f"{what} is malformed: it passes authentication, but srdw_fast did not write it")
