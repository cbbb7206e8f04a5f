"""Declares settings as dataclass fields, and addresses them by dotted key."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import FrozenInstanceError, dataclass, field, fields, is_dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, get_type_hints


@dataclass(frozen=True)
class FieldMetadata:
    doc: str = ""
    low: float = 0
    high: float = math.inf
    mutable_on_resume: bool = False  # whether a resumed run may change the value
    ratio: float | None = None  # if the value is None, use this fraction of the agent's updates
    max_updates: int = 0  # upper bound of the value derived from `ratio`


class SettingEntry(NamedTuple):
    key: str  # such as `train.updates`
    name: str  # such as `updates`
    value: Any
    type: Any
    metadata: FieldMetadata


class ImmutableConfig:
    """Rejects reassignment. With `frozen=True`, every user's subclass would have to repeat it."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:
            raise FrozenInstanceError(f"cannot assign to {name!r}; use dataclasses.replace")
        super().__setattr__(name, value)


def setting(default: Any, doc: str, **options: Any) -> Any:
    """Return a dataclass field with `FieldMetadata`. A callable `default` is a factory."""
    metadata = {"setting": FieldMetadata(doc, **options)}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


runtime_setting = partial(
    setting, mutable_on_resume=True
)  # a setting that a resumed run may change


def define_update_count(doc: str, ratio: float, max_updates: int, low: int = 1) -> Any:
    """Return a field for a number of updates that scales with `train.updates` unless it is set."""
    return setting(None, doc, ratio=ratio, max_updates=max_updates, low=low)


def iter_settings(config: Any, prefix: str = "") -> Iterator[SettingEntry]:
    """Yield every setting of `config` and of its nested configs."""
    for name, annotation, metadata in _inspect_fields(config.__class__):
        value = getattr(config, name)
        if is_dataclass(value):
            yield from iter_settings(value, f"{prefix}{name}.")
        else:
            yield SettingEntry(prefix + name, name, value, annotation, metadata)


def replace_settings(config: Any, values: dict[str, Any]) -> Any:
    """Return a copy of `config` with `values`, by dotted key. They are not validated."""
    changes, sections = {}, defaultdict[str, dict[str, Any]](dict)
    for key, value in values.items():
        name, _, nested_key = key.partition(".")
        if is_dataclass(getattr(config, name, None)):
            sections[name][nested_key] = value
        elif key in config.__dataclass_fields__:
            changes[key] = value
    for name, section in sections.items():
        changes[name] = replace_settings(getattr(config, name), section)
    return replace(config, **changes)


@cache
def _inspect_fields(config_class: type) -> list[tuple[str, Any, FieldMetadata]]:
    """Return each field's name, type and metadata. A new default inherits the base's metadata."""
    metadata = {
        entry.name: entry.metadata["setting"]
        for base in filter(is_dataclass, reversed(config_class.__mro__))
        for entry in fields(base)
        if "setting" in entry.metadata
    }
    hints, names = get_type_hints(config_class), (entry.name for entry in fields(config_class))
    return [(name, hints[name], metadata.get(name, FieldMetadata())) for name in names]
