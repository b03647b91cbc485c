"""Runs a library's pruner, and keeps the ``triton.Config`` objects that it returns.

A pruner may build new configs, attach or remove hooks, or change the library's list in place, and may do so differently
for each shape. What it returned for a call is what that call must run.
"""

from __future__ import annotations

import os
import threading
from typing import Any

from triton.runtime.autotuner import Autotuner

from tunefleet.backends.attachment import attachment_of

_lock = threading.RLock()  # held while the library's configs are not as it left them


def _unlock_in_child() -> None:
    """The thread that was pruning does not exist in a forked child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


def own_configs(autotuner: Any) -> list[Any]:
    """The configs that the library listed. Triton-Ascend's subclass keeps them apart from those it generates."""
    return vars(autotuner).get("user_configs", autotuner.configs)


def has_pruner(autotuner: Any) -> bool:
    """Whether pruning runs the library's own code on the configs. A ``perf_model`` sees only their values."""
    return bool(autotuner.early_config_prune) or type(autotuner).prune_configs is not Autotuner.prune_configs


def _state_of(config: Any) -> dict[str, Any]:
    return {**vars(config), "kwargs": dict(config.kwargs)}


def _copy_of(config: Any) -> Any:
    duplicate = object.__new__(type(config))  # `copy.copy` would drop the attributes that a subclass adds.
    duplicate.__dict__ = _state_of(config)
    return duplicate


def _with_first_copies(autotuner: Any) -> list[tuple[Any, Any]]:
    """Each listed config, with a copy from when the list was first seen."""
    attachment = attachment_of(autotuner)
    listed = own_configs(autotuner)
    if attachment.listed is not listed:
        with _lock:
            attachment.first_copies = [(config, _copy_of(config)) for config in listed]
            attachment.listed = listed
    return attachment.first_copies


def unpruned_configs(autotuner: Any) -> list[Any]:
    """The listed configs, as they were before any pruner had changed them."""
    if not has_pruner(autotuner):
        return own_configs(autotuner)
    return [first for _, first in _with_first_copies(autotuner)]


def listed_objects(autotuner: Any) -> list[Any]:
    """The library's own objects, which a pruner may know by identity. Pass them to ``prune``."""
    if not has_pruner(autotuner):
        return list(own_configs(autotuner))
    return [config for config, _ in _with_first_copies(autotuner)]


def prune(autotuner: Any, tuner: Any, kwargs: dict[str, Any]) -> list[Any]:
    """What is left of the configs of ``tuner``, a copy of the autotuner. No call's pruning affects another's."""
    if not has_pruner(autotuner):
        return list(tuner.prune_configs(kwargs))
    with _lock:
        pairs = _with_first_copies(autotuner)
        found = [vars(config) for config, _ in pairs]
        for config, first in pairs:
            config.__dict__ = _state_of(first)
        try:
            return [_copy_of(config) for config in tuner.prune_configs(kwargs)]
        finally:
            for (config, _), state in zip(pairs, found, strict=True):
                config.__dict__ = state
