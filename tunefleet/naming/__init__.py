"""Names for modules and functions that are the same whether their file is run as a script or imported."""

import os
import sys
from typing import Any


def module_of_file(path: str) -> tuple[str, str]:
    """The name under which a file is imported, and the folder that must be on ``sys.path`` for that."""
    folder, file = os.path.split(os.path.abspath(path))
    stem = os.path.splitext(file)[0]
    parts = [] if stem == "__init__" else [stem]
    while os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        parts.insert(0, package)
    return ".".join(parts), folder


def module_name(function: Any) -> str:
    """The name of the module that defines a function."""
    name: str = function.__module__
    file = getattr(sys.modules.get(name), "__file__", None)
    # A folder with no __init__.py is left out, so that ops/work.py has one name however it is reached.
    return module_of_file(file)[0] if file and _has_unstable_name(name) else name


def _has_unstable_name(name: str) -> bool:
    """Whether a module's name depends on how it was started: it is a script, or is in a namespace package."""
    top_package = sys.modules.get(name.partition(".")[0])
    return name in ("__main__", "__mp_main__") or getattr(top_package, "__file__", None) is None


def qualified_name(function: Any) -> str:
    """``module:function``, the name under which a kernel or a workload is stored."""
    return f"{module_name(function)}:{function.__qualname__}"
