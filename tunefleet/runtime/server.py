"""Answers kernel calls from tables in a serving process. It never tunes, and does no I/O on a repeated call's path."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tunefleet.backends.kernel_call import KernelCall
from tunefleet.caching import MAX_TOKENS, make_room
from tunefleet.errors import NoAnswer
from tunefleet.model import MATCHES, Config, Key, Target
from tunefleet.naming.kernels import plain_name
from tunefleet.runtime.catalog import Catalog, Usable
from tunefleet.runtime.choosing import default_is_refused, first_allowed, unguarded_failure
from tunefleet.runtime.keys import key_without_objects, make_key, marks
from tunefleet.runtime.lookup import Section
from tunefleet.runtime.misses import MissLog
from tunefleet.runtime.switches import is_on
from tunefleet.runtime.tunable import TunableCall

MEMO_SIZE = MAX_TOKENS
_MAX_COUNTED = 1_000_000  # distinct keys, for each kind of match
_MAX_MESSAGES = 16384


class Served(NamedTuple):
    """The answer for one kind of call."""

    config: Config | None  # None leaves the choice to the library.
    miss: str | None  # the name to count in the log of misses, if any
    match: str  # exact, nearest, other-device, default or stale


class Server:
    """Holds the tables, a memo of its choices, and what it has counted and said. Any thread may add to those.

    The memo is by token: a value that is much quicker to build than a key, and differs whenever keys or devices do.
    No lock is held while a call is looked up. That runs the user's code, during which another thread may fork.
    """

    marks = staticmethod(marks)  # The backends build tokens too, and can't import this layer.

    def __init__(
        self,
        load: Callable[[], Sequence[Section]],
        *,
        misses: str | None = None,
        allow_stale: bool = False,
        device: str | None = None,
        strict: bool = False,
        exact_only: bool = False,
    ) -> None:
        self._catalog = Catalog(load, allow_stale=allow_stale, device=device)
        self.strict = strict
        self.exact_only = exact_only
        self.misses = None if misses is None else MissLog(misses)
        self.memo: dict[Hashable, Served] = {}
        # Kernels are known by the id of their tunable or autotuner, which is kept alive so that no id is reused.
        self._owners: dict[int, Any] = {}
        self._counted: dict[str, set[int]] = {match: set() for match in MATCHES}  # a hash of each distinct key
        self._said: dict[Hashable, object] = {}
        self._logging = is_on("TUNEFLEET_LOG")

    def tables(self) -> dict[str, list[Section]]:
        """The sections by kernel, of all versions. They are loaded at the first call."""
        return self._catalog.tables()

    def stats(self) -> dict[str, int]:
        return {match: len(hashes) for match, hashes in self._counted.items()}

    def kernels_to_route(self) -> frozenset[str] | None:
        """The plain names of the kernels whose calls it must see. None stands for all."""
        if self.strict or self.misses is not None:
            return None
        try:
            return frozenset(map(plain_name, self.tables()))
        except Exception:  # `choose` reports it.
            return None

    # Serving a call

    def __call__(self, call: KernelCall) -> Any:
        """Runs a library's call with the table's config, or else as it is."""
        try:
            values = call.key_values()
            token = (values, marks(call.args, call.kwargs, values is None, call.launch_grid))
            hash(token)
        except Exception:  # `choose` needs no token, and reports any fault that it meets too.
            token = None
        config, miss, _ = self.answer(None if token is None else (id(call.owner), token), call)
        if token is not None:
            try:
                call.remember(self, token, config=config, miss=miss)
            except Exception as error:
                config = self._after_fault(call, error).config
        # The kernel runs outside every `try`, so its own errors pass through and it never runs twice.
        return call.untuned() if config is None else call.run(config)

    def answer(self, token: Hashable | None, call: KernelCall) -> Served:
        """``choose``, through the memo unless the token is None. A miss is counted."""
        served = self.memo.get(token)
        if served is None:
            served = self.choose(call)
            if token is not None:
                make_room(self.memo, MEMO_SIZE)
                self.memo[token] = served
        if served.miss is not None and self.misses is not None:
            self.misses.count(served.miss)
        return served

    def choose(self, call: KernelCall) -> Served:
        """Looks a call up, without the memo, and runs nothing. Its key is counted for ``stats``.

        Raises:
            NoAnswer: the server is strict and the table has no answer, or a tunable has no default to fall back on.
        """
        self._owners[id(call.owner)] = call.owner
        try:
            return self._look_up(call)
        except (NoAnswer, Warning):  # A warning is raised only in a program that has asked for that.
            raise
        except Exception as error:
            return self._after_fault(call, error)

    def _look_up(self, call: KernelCall) -> Served:
        arguments, fields = call.key_parts()
        key = make_key(arguments, fields)
        here, found = self._catalog.find(call, arguments)
        usables = [usable for usable in found if usable.sections]
        older_key = key_without_objects(arguments, fields) if found else key
        config, choice, why = first_allowed(call, usables, key=key, older_key=older_key, exact_only=self.exact_only)
        stale = self._stale_sections(call, found)
        if choice is not None:
            match = choice.match
        else:
            causes = [
                cause for section, cause in stale if not usables or key in section.keys or older_key in section.keys
            ]
            match = "stale" if causes else "default"
            why = f"its entries are stale, as {causes[0]}" if causes else why
        # Finding a kernel's name reads its source, which is spared for one that no table has.
        self._count(match, (call.kernel if found else id(call.owner), key, here.device))
        miss = None
        if self.misses is not None and match != "exact":
            miss = MissLog.name(call.kernel, key, here.device, here.arch)
        if choice is None and self.strict:
            if self.misses is not None and miss is not None:
                self.misses.count(miss)
            raise NoAnswer(
                f"{call.kernel} has no config for {key} on {here.device}: {why}. Tune it, or turn strict off."
            )
        if stale and not any(usable.own for usable in usables):
            advice = "Tune it again, or pass allow_stale=True to tunefleet.use."
            message = f"the table's entries for {call.kernel} are skipped: {stale[0][1]}. {advice}"
            if self._is_news(message):
                warnings.warn(f"tunefleet: {message}", stacklevel=1)  # A program may turn this one into an error.
        if choice is None:
            config = self._fallback(call, usables, keys=(key, older_key), here=here)
        elif match != "exact" and key not in choice.section.keys and isinstance(call, TunableCall):
            self._warn_of_shapes(call, usables)
        if self._logging:
            shown = "its own choice" if config is None else str(config) or "{}"
            message = f"{call.kernel} {key} on {here.device}: {shown} ({match}: {choice.why() if choice else why})"
            if self._is_news(message):
                print(f"tunefleet: {message}", file=sys.stderr)
        return Served(config, miss, match)

    def _stale_sections(self, call: KernelCall, found: Sequence[Usable]) -> list[tuple[Section, str]]:
        """The kernel's own sections that were skipped, each with the cause."""
        stale = []
        for section, cause in (pair for usable in found for pair in usable.stale):
            # Entries under the plain name may be another kernel's, and are not missed by one that has its own.
            is_borrowed = section.kernel == call.plain_name != call.kernel
            if not is_borrowed:
                stale.append((section, cause))
            elif call.kernel not in self.tables():
                stale.append((section, f"{cause}, or they are those of another {call.plain_name}"))
        return stale

    def _fallback(
        self, call: KernelCall, usables: Sequence[Usable], *, keys: Sequence[Key], here: Target
    ) -> Config | None:
        config = call.fallback(keys[0], usables[0].target if usables else here)
        if config is not None and default_is_refused(config, usables, keys):
            cause = "its default failed in tuning or is banned"
            raise NoAnswer(f"{call.kernel} has no tuned config for {keys[0]}, and {cause}")
        return config

    def _after_fault(self, call: KernelCall, error: Exception) -> Served:
        """The answer that the call would have had with no table. Raises if there is none, or the server is strict."""
        name = _name_of(call)
        cause = f"{type(error).__name__}: {error}"
        self._count("default", id(call.owner))  # It has no key, so all of a kernel's faults count as one.
        if self.strict:
            raise NoAnswer(f"{name} can't be served, because its lookup failed with {cause}") from error
        is_table_error = error is self._catalog.load_error
        config = None
        if isinstance(call, TunableCall):
            # A tunable's author uses tunefleet on purpose, and is stopped by a table that can't be read.
            if is_table_error or call.default() is None or self.default_is_wrong(call):
                raise error
            config = call.untuned_config()
        if is_table_error:
            self._warn(f"libraries' kernels are left to their own tuners: {error}")
        else:
            outcome = "is left to its own tuner" if config is None else "runs its default"
            self._warn(f"{name} {outcome} where its lookup fails: {cause}", topic=("fault", id(call.owner)))
        return Served(config, None, "default")

    def default_is_wrong(self, call: TunableCall) -> bool:
        sections = [section for each in self._catalog.sections_by_name(call).values() for section in each]
        return any(section.default_is_wrong and section.default == call.default() for section in sections)

    # Counting and telling

    def _count(self, match: str, identity: Hashable) -> None:
        if len(self._counted[match]) < _MAX_COUNTED:
            self._counted[match].add(hash(identity))

    def _warn_of_shapes(self, call: TunableCall, usables: Sequence[Usable]) -> None:
        if self._is_news(("shapes", id(call.owner))) and (failure := unguarded_failure(call, usables)):
            config, key = failure
            self._warn(
                f"{call.kernel} is served configs from other shapes, though {config} passed on one and failed on "
                f"{key}. Give it a `where` that says on which shapes a config works, or pass exact_only=True."
            )

    def _warn(self, message: str, topic: Hashable = None) -> None:
        """Once for each topic, or else for each message. It stops no call, even where warnings are errors."""
        if self._is_news(topic or message):
            try:
                warnings.warn(f"tunefleet: {message}", stacklevel=1)
            except UserWarning:
                print(f"tunefleet: {message}", file=sys.stderr)

    def _is_news(self, topic: Hashable) -> bool:
        """True for the first caller with each topic, up to a limit."""
        mine = object()
        return len(self._said) < _MAX_MESSAGES and self._said.setdefault(topic, mine) is mine


def _name_of(call: KernelCall) -> str:
    """For the report of a fault, which may lie in finding the name."""
    with contextlib.suppress(Exception):
        return call.plain_name
    return f"a kernel of the class {type(call.owner).__name__}"
