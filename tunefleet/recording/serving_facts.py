"""What a recording keeps of a kernel so that ``warm`` can look it up in a table as the program will."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tunefleet.backends.kernel_call import KernelCall
from tunefleet.model import Config, Key
from tunefleet.naming.kernels import plain_name
from tunefleet.runtime.catalog import Identity, Version
from tunefleet.runtime.choosing import Traits
from tunefleet.runtime.fingerprint import Walk
from tunefleet.runtime.keys import key_without_objects, make_key


class ServingFacts(NamedTuple):
    identity: Identity
    traits: Traits
    default: Config | None  # a tunable's
    has_own_tuner: bool  # With no answer, it benchmarks its configs.


def describe(call: KernelCall) -> dict[str, Any]:
    """For the kernel's definition."""
    traits = Traits.of(call)
    default = call.default() if traits.is_tunable else None
    return {
        "names": [call.plain_name, call.suffixed_name],
        "version": Version.of(Walk(*call.code), with_released=True)._asdict(),
        "traits": traits._asdict(),
        "default": None if default is None else json.loads(default.text),
        "has_own_tuner": not traits.is_tunable and call.without_override().own_choice(()) is None,
    }


def read(kernel: str, definition: Mapping[str, Any]) -> ServingFacts:
    """A definition that could not be written in full has only its fingerprint."""
    facts = definition.get("serving")
    if facts is None:
        identity = Identity(plain_name(kernel), kernel, Version([definition["fingerprint"]], packages=[]))
        traits = Traits(is_tunable=False, serves_nearest=True, has_reference=False)
        return ServingFacts(identity, traits, default=None, has_own_tuner=True)
    plain, suffixed = facts["names"]
    return ServingFacts(
        identity=Identity(plain, suffixed, Version(**facts["version"])),
        traits=Traits(**facts["traits"]),
        default=None if facts["default"] is None else Config(facts["default"]),
        has_own_tuner=facts["has_own_tuner"],
    )


def object_fields(call: KernelCall) -> list[str]:
    """For a sample: the fields of its key that release 0.1.0 did not store."""
    return sorted(make_key(*call.key_parts()).keys() - key_without_objects(*call.key_parts()).keys())


def older_key(key: Key, sample: Mapping[str, Any] | None) -> Key:
    """The key as release 0.1.0 stored it. ``sample`` is any of the same family."""
    added = sample.get("object_fields", ()) if sample else ()
    return Key({name: value for name, value in key.items() if name not in added})
