"""Resolve the name of a plug-in to its object, and fingerprint a plug-in's code."""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from inspect import getmodule
from operator import attrgetter, itemgetter, methodcaller
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from numpy import ufunc

from probekit.config import Config, compute_digest
from probekit.errors import ProbekitError

_LIBRARY_DIRECTORIES = {"site-packages", "dist-packages"}
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice, Path)


def is_reference(name: str) -> bool:
    """Whether `name` has the form `module:attribute`."""
    module_name, _, attribute = name.partition(":")
    return all(part.isidentifier() for part in [*module_name.split("."), attribute])


def list_entry_points(kind: str) -> dict[str, EntryPoint]:
    """Return the plug-ins of installed packages by name, without importing them."""
    return {each.name: each for each in entry_points(group=f"probekit.{kind}s")}


def resolve(kind: str, name: str, built_ins: Mapping[str, Any]) -> Any:
    """Return the object that a user named. Never pass a name that was read from a file.

    Args:
        kind: Such as `probe`. Installed packages add names in the entry point group
            `probekit.probes`.
        name: A key of `built_ins`, an entry point's name, or `module:attribute`. The module must
            be installed, already imported, or in the current directory.
        built_ins: The objects that probekit ships.

    Raises:
        ProbekitError: If there is no such name, or the import fails.
    """
    if name in built_ins:
        return built_ins[name]
    module_name, _, attribute = name.partition(":")
    installed = {} if attribute else list_entry_points(kind)
    if not (is_reference(name) or name in installed):
        raise ProbekitError(
            f"There is no {kind} {name!r}. Use {', '.join([*built_ins, *installed])}, "
            "or module:attribute for your own."
        )
    sys.path.append(directory := str(Path.cwd()))
    try:
        return (
            getattr(import_module(module_name), attribute) if attribute else installed[name].load()
        )
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ProbekitError(
            f"Cannot load the {kind} {name}: {error}. Its module must be installed, "
            "or be in the current directory."
        ) from error
    finally:
        sys.path.remove(directory)


def digest_source_file(plugin: Any) -> str | None:
    """Return the digest of the file that defines `plugin`, or None if there is no such file."""
    path = Path(getattr(getmodule(plugin), "__file__", None) or "")
    return compute_digest(path.read_bytes()) if path.is_file() else None


def digest_code(plugin: Any) -> str:
    """Return a digest of a class, function or dataclass instance, as it is defined in this process.

    It covers the bytecode and constants of `plugin` and of the user's code that it refers to, so
    it also works in a notebook or on standard input. Library code counts by its name only.
    """
    definition = plugin.func if isinstance(plugin, partial) else plugin
    package = str(getattr(definition, "__module__", None)).partition(".")[0]
    source_digest = None if package == "probekit" else digest_source_file(definition)
    digest = hashlib.sha256(str(source_digest).encode())
    for part in _describe(plugin, package, {}):
        digest.update(part if isinstance(part, bytes) else part.encode())
    return digest.hexdigest()[:16]


def _is_library(module_name: str | None, plugin_package: str) -> bool:
    package = str(module_name).partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = package in sys.stdlib_module_names or _LIBRARY_DIRECTORIES & {*Path(path).parts}
    return package == "probekit" or (package != plugin_package and bool(is_installed))


def _list_names(code: CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in nested for name in _list_names(each))]


def _describe(value: Any, package: str, visited: dict[int, Any]) -> Iterator[str | bytes]:
    """Yield a description of `value` that is the same in every process."""
    if isinstance(value, _SCALARS):
        yield repr(value)
        return
    if id(value) in visited:
        return
    visited[id(value)] = value  # the reference keeps the id from being reused
    children: list[Any] = []
    if isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, type | FunctionType) and _is_library(value.__module__, package):
        yield f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, FunctionType) and value.__module__.startswith("probekit."):
            children = [cell.cell_contents for cell in value.__closure__ or ()]  # as an edit's
    elif isinstance(value, BuiltinFunctionType | ufunc):
        yield value.__name__
    elif isinstance(value, MethodType):
        children = [value.__func__, value.__self__]
    elif isinstance(value, attrgetter | itemgetter | methodcaller):
        children = [value.__reduce__()]
    elif isinstance(value, type):
        ignored = ("_abc_", "__pydantic_", "__annotat", "__signature", "__firstline", "__slotnames")
        members = {name: each for name, each in vars(value).items() if not name.startswith(ignored)}
        children = [value.__bases__, members]
        if issubclass(value, Config):  # pydantic moves the defaults out of the class
            fields = value.model_fields.items()
            children += [{name: [each.default, each.default_factory] for name, each in fields}]
    elif isinstance(value, FunctionType):
        names = _list_names(value.__code__)
        referenced = [value.__globals__[name] for name in names if name in value.__globals__]
        for module in [each for each in referenced if isinstance(each, ModuleType)]:
            if not _is_library(module.__name__, package):
                referenced += [vars(module)[name] for name in names if name in vars(module)]
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        children = [value.__code__, value.__defaults__, value.__kwdefaults__, closure, referenced]
    elif isinstance(value, CodeType):
        children = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, set | frozenset):
        children = sorted(value, key=repr)
    elif isinstance(value, list | tuple):
        children = list(value)
    elif isinstance(value, property):
        children = [value.fget]
    elif isinstance(value, partial):
        children = [value.func, value.args, value.keywords]
    elif hasattr(value, "__wrapped__"):  # static and class methods, and caches
        children = [value.__wrapped__]
    elif hasattr(value, "tolist"):  # arrays and tensors
        yield repr(value.tolist())
    else:
        is_stateful = (
            hasattr(value, "state_dict")
            or is_dataclass(value)
            or isinstance(value, Config)
            or not _is_library(type(value).__module__, package)
        )
        children = [type(value), getattr(value, "__dict__", None) if is_stateful else None]
    yield f"[{len(children)}"
    for child in children:
        yield from _describe(child, package, visited)
