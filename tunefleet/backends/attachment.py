"""All that tunefleet remembers about another library's kernel or autotuner, in one attribute of that object."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tunefleet.backends.kernel_call import Wrap

ATTRIBUTE = "_tunefleet"


class Pruned(NamedTuple):
    """What a library's pruner returned for one kind of call. Both dicts are by the text of the config."""

    configs: dict[str, Any]
    copies: dict[str, Any]  # the autotuner pinned to each, as in `Attachment.copies`


@dataclass(slots=True)
class Attachment:
    """The object's own backend changes this, as it routes and runs the object's calls."""

    override: Wrap | None = None  # from `tunefleet.override`

    recorded: Any = None  # what the recorder knows of its calls; kept here, so that it dies with the object

    # Our copies of the library's object: for Triton an autotuner pinned to each config, and for TileLang a
    # compiler for each set of pass options. By the text of the config or the options.
    copies: dict[str, Any] = field(default_factory=dict)

    # On a Triton autotuner of the library's own
    best_config_was_read: bool = False  # Other code uses this kernel's config too.
    # For each token already served: the pinned copy, or None for the library's own choice; and any miss to count.
    shortcuts: dict[Hashable, tuple[Any, str | None]] = field(default_factory=dict)
    shortcuts_server: Any = None  # the server that chose them; they are void under any other

    # On a Triton autotuner that has a pruner
    listed: list[Any] | None = None  # the library's list of configs that `first_copies` was made from
    first_copies: list[tuple[Any, Any]] = field(default_factory=list)  # each config, and a copy from before any pruning
    added: list[Any] = field(default_factory=list)  # the configs that its override added last
    pruned: dict[Hashable, Pruned] = field(default_factory=dict)  # for each kind of call

    # On a Triton kernel that `torch.compile` has traced
    traced_positional: int = 0  # how many arguments its last launch passed by position
    has_traced_grid_function: bool = False  # Some launch's grid is a function of the config.

    # On a Triton autotuner that `torch.compile` has made
    traced_from: Any = None  # the kernel that it was tracing

    # On one of our copies of a Triton autotuner
    is_copy: bool = False
    pinned_configs: list[Any] | None = None  # its list of one config, if that config has no hook to run
    pinned_arguments: dict[str, Any] = field(default_factory=dict)  # that config, as keyword arguments

    # On a TileLang autotuner
    tuned_names: frozenset[str] | None = None  # the parameters that its configs set


def attachment_of(owner: Any) -> Attachment:
    """Made on first use."""
    attributes = vars(owner)
    attachment: Attachment = attributes.get(ATTRIBUTE) or attributes.setdefault(ATTRIBUTE, Attachment())
    return attachment
