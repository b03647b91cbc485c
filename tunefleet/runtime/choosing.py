"""Which of the configs that the lookup offers one call may run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tunefleet.backends.kernel_call import KernelCall
from tunefleet.model import Config, Key
from tunefleet.runtime.catalog import Usable
from tunefleet.runtime.lookup import Choice, lookup, was_checked
from tunefleet.runtime.tunable import TunableCall
from tunefleet.search_spaces.space import Space, as_space, with_own_values


class Chosen(NamedTuple):
    config: Config | None  # the user's own config that the choice stands for
    choice: Choice | None
    why_none: str = "the table has nothing for it"


class Traits(NamedTuple):
    """What decides whether a kernel may be served a config from another shape."""

    is_tunable: bool
    serves_nearest: bool
    has_reference: bool

    @classmethod
    def of(cls, call: KernelCall) -> Traits:
        return cls(isinstance(call, TunableCall), call.serves_nearest, has_reference=call.reference() is not None)


def first_allowed(call: KernelCall, usables: Sequence[Usable], *, key: Key, older_key: Key, exact_only: bool) -> Chosen:
    """The lookup's best choice that this call may run. ``older_key`` is the key as release 0.1.0 stored it."""
    nothing = Chosen(None, None)
    if not usables:
        return nothing
    target = usables[0].target
    space = as_space(call.space(target))
    default = call.default()
    for offer in offers(Traits.of(call), usables, key=key, older_key=older_key, exact_only=exact_only):
        choice = offer.choice
        if choice is None:
            nothing = offer
            continue
        config = space.find(choice.config)
        if config is None and choice.config == default:
            config = default  # It competes whether or not the space has it.
        if config is None and choice.match == "exact" and call.has_hints:
            config = choice.config  # It may have been a hint, and those can take seconds to list.
        if config is None and choice.match == "exact":
            config = _starting_point(call, usables, space, choice.config)
        if config is not None and call.allows(config, target):
            return Chosen(config, choice)
    return nothing


def offers(
    traits: Traits, usables: Sequence[Usable], *, key: Key, older_key: Key, exact_only: bool
) -> Iterator[Chosen]:
    """The choices to put to the kernel's space and ``where``, the best first. This runs none of the user's code.

    A choice that is withheld appears as the reason alone.
    """
    for choice in _choices(usables, key, older_key):
        if choice.match != "exact":
            if exact_only or not traits.serves_nearest:
                yield Chosen(None, None, "it is served only on keys that were tuned on this device model")
                return
            if (risk := _risk_on_other_shapes(traits, usables)) and not was_checked(choice, key):
                yield Chosen(None, None, f"{risk}, and no config was checked on this key")
                continue
        yield Chosen(choice.config, choice)


def _starting_point(call: KernelCall, usables: Sequence[Usable], space: Space, config: Config) -> Config | None:
    """A winner that the space never had, as opposed to one that has been taken out of it."""
    if not any(config.text in section.outside_space for usable in usables for section in usable.sections):
        return None
    if not config.keys() <= space.values.keys():
        return None
    own = with_own_values(space, config)
    return own if call.survives_pruning(own) else None


def _risk_on_other_shapes(traits: Traits, usables: Sequence[Usable]) -> str | None:
    """Why a library's kernel must not run a config from another shape. A tunable's author has ``where`` for that."""
    if traits.is_tunable:
        return None
    if traits.has_reference:
        return "its own tuner checks each shape against a reference"
    if any(section.shape_failures for usable in usables for section in usable.sections):
        return "some of its configs work on some shapes only"
    return None


def unguarded_failure(call: TunableCall, usables: Sequence[Usable]) -> tuple[Config, Key] | None:
    """A config that works on some shapes only, and a key on which it failed though ``where`` still accepts it."""
    target = usables[0].target
    for usable in usables:
        for section in usable.sections:
            for text, key in section.shape_failures.items():
                try:
                    config = call.tunable.space_for(key, target).find(Config.parse(text))
                    is_accepted = config is not None and call.tunable.filter_for(key, target)(config)
                except Exception:  # The key is a stored one, and this call must not fail over it.
                    is_accepted = True
                if is_accepted:
                    return Config.parse(text), key
    return None


def default_is_refused(config: Config, usables: Sequence[Usable], keys: Sequence[Key]) -> bool:
    return any(
        section.refuses_default(config, key) for usable in usables for section in usable.sections for key in keys
    )


def _choices(usables: Sequence[Usable], key: Key, older_key: Key) -> Iterator[Choice]:
    """The configs for a key, the best first. Entries with the plain name or the older key follow those without."""
    if len(usables) == 1 and older_key == key:
        yield from lookup(usables[0].own, usables[0].others, key)
        return
    sections = [section for usable in usables for section in usable.sections]
    # An entry with the older key does not say which function it was tuned with. It is trusted until the key is tuned
    # again, and is offered to other shapes until any key is.
    added = key.keys() - older_key.keys()
    tuned_again = [
        {name: value for name, value in tuned.items() if name not in added}
        for section in sections
        for tuned in section.keys
        if added and all(tuned.get(name) is not None for name in added)
    ]
    exact_keys = [key] if older_key in tuned_again else [key, older_key]
    nearest_keys = [key] if tuned_again else [key, older_key]
    exact = (
        choice
        for each in dict.fromkeys(exact_keys)
        for usable in usables
        for section in usable.own
        if each in section.keys
        for choice in itertools.islice(section.choices(each), 1)
        if choice.match == "exact"
    )
    nearest = (
        choice
        for each in dict.fromkeys(nearest_keys)
        for usable in usables
        for choice in lookup(usable.own, usable.others, each)
    )
    own = [section for usable in usables for section in usable.own]
    for choice in itertools.chain(exact, nearest):
        is_own_winner = choice.match == "exact" and key in choice.section.keys and choice.section in usables[0].own
        if is_own_winner or not any(section.refuses(key, choice.config) for section in own):
            yield choice
