"""Loads tunefleet in every Python process of a command that ``tunefleet record`` or ``tunefleet run`` has started.

Those put this folder first on ``PYTHONPATH``, and Python imports this file as it starts. Any Python 3 must be able to
read it, since the command may start others than the one that tunefleet is installed in.
"""

import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_LEAST_PYTHON = (3, 11)


def _run_the_hidden_sitecustomize() -> None:
    """The user or the system may have a module of this name further down the path."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this_module = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize") is not None:
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


def _import_tunefleet() -> None:
    """By its path, so that this Python need not have it installed, and gains no other package from beside it."""
    if sys.version_info < _LEAST_PYTHON:
        sys.stderr.write("tunefleet: " + sys.executable + " is older than Python 3.11, so it runs as it is\n")
    elif "tunefleet" not in sys.modules:
        spec = importlib.util.spec_from_file_location("tunefleet", os.path.join(os.path.dirname(_HERE), "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["tunefleet"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["tunefleet"])


try:
    _run_the_hidden_sitecustomize()
finally:
    _import_tunefleet()
