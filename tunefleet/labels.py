"""Short labels for the rows of a table: only as much of a kernel's name or of a key as tells the rows apart."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tunefleet.model import Key, is_size
from tunefleet.wording import PER_TENSOR_FIELDS, short_key

_ABSENT = object()


def short_names(kernels: Iterable[str]) -> dict[str, str]:
    """For each kernel, the shortest of its names that no other of them has. Commands take any of these."""
    forms = {kernel: _forms(kernel) for kernel in kernels}
    uses = collections.Counter(form for own in forms.values() for form in set(own))
    return {kernel: next((form for form in own if uses[form] == 1), kernel) for kernel, own in forms.items()}


def _forms(kernel: str) -> list[str]:
    """Such as ``f``, ``make.f``, ``f@1f2e``, ``ops:make.f`` and the whole of ``lib.ops:make.f@1f2e``."""
    plain, at, suffix = kernel.partition("@")
    module, colon, qualified = plain.rpartition(":")
    if not colon:  # It was given its name.
        return [kernel]
    last = qualified.rpartition(".")[2]
    return [last, qualified, f"{last}{at}{suffix}", f"{module.rpartition('.')[2]}:{qualified}", kernel]


def sizes_of(key: Key) -> Key:
    return Key({name: value for name, value in key.items() if is_size(value)})


def common_fields(keys: Iterable[Key]) -> Key:
    first, *others = dict.fromkeys(keys)
    return Key({name: value for name, value in first.items() if all(key.get(name, _ABSENT) == value for key in others)})


def _by_tensor(key: Key) -> Key:
    """With a field for each word of ``dtypes`` and ``layout``, such as ``dtypes[3]``."""
    fields: dict[str, Any] = {}
    for name, value in key.items():
        words = value.split(",") if name in PER_TENSOR_FIELDS and isinstance(value, str) else [value]
        fields.update({name: value} if len(words) == 1 else {f"{name}[{at}]": word for at, word in enumerate(words)})
    return Key(fields)


def _without_common(keys: Mapping[Key, Key]) -> dict[Key, str]:
    """Of options that vary together one is enough, and the kernel's own say more than those that tunefleet adds."""
    left_out = set(common_fields(keys.values()))
    options = {name for form in keys.values() for name in form if name not in left_out and not is_size(form[name])}

    def kinds(names: Collection[str]) -> int:
        return len({repr([form.get(name) for name in names]) for form in keys.values()})

    all_kinds = kinds(options)
    for name in sorted(options, key=lambda name: (name.partition("[")[0] not in PER_TENSOR_FIELDS, -len(name), name)):
        if kinds(options - {name}) == all_kinds:
            options.remove(name)
            left_out.add(name)
    return {
        key: short_key(Key({name: form[name] for name in form if name not in left_out})) for key, form in keys.items()
    }


def key_labels(keys: Iterable[Key]) -> dict[Key, str]:
    """For each of one kernel's keys, the fields in which they differ."""
    distinct = {key: key for key in keys}
    labels = _without_common(distinct)
    if len(set(labels.values())) < len(labels):
        labels = _without_common({key: _by_tensor(key) for key in distinct})
    return labels


class Labels:
    """Holds the labels for a table's rows, each of which has a kernel and a key."""

    def __init__(self, rows: Iterable[Any]) -> None:
        keys = collections.defaultdict(list)
        for row in rows:
            keys[row.kernel].append(row.key)
        self._names = short_names(keys)
        self._keys = {kernel: key_labels(own) for kernel, own in keys.items()}
        self.is_one_kernel = len(keys) == 1
        # What the labels leave out, if all rows are of one kernel.
        self.shared = short_key(common_fields(*keys.values())) if self.is_one_kernel else ""

    def kernel(self, row: Any) -> str:
        return self._names[row.kernel]

    def key(self, row: Any) -> str:
        return self._keys[row.kernel][row.key]
