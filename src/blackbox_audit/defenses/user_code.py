"""Import of the file or module that defines a custom defense."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from blackbox_audit.defenses.user_errors import translate_user_errors
from blackbox_audit.errors import AuditError

_FILE_MODULE_PREFIX = "_audited_"
# Each directory that was added to sys.path, with the top-level packages that were imported before.
_added_directories: list[tuple[Path, set[str]]] = []


@dataclass(frozen=True)
class UserFunction:
    function: Callable[..., Any]
    reset: Callable[[], object] | None = None
    create_instance: Callable[[], Callable[..., Any]] | None = None  # set if `function` was constructed from a class


def load_function(name: str, arguments: dict[str, Any], key: str) -> Callable[..., Any]:
    """Load FILE.py:NAME or package.module:NAME, and construct a class with or bind a function to `arguments`."""
    return load_user_function(name, arguments, key).function


def load_user_function(name: str, arguments: dict[str, Any], key: str, reset_name: str | None = None) -> UserFunction:
    """Like `load_function`, and also load the reset function `reset_name`. `key` is the config key, for errors."""
    module, target = _import_attribute(name, key)
    reset = None if reset_name is None else _load_reset_function(reset_name, module)
    if not inspect.isclass(target):
        _validate_callable(target, name, key)
        return UserFunction(partial(target, **arguments) if arguments else target, reset)
    create_instance: Callable[[], Any] = partial(target, **arguments)
    with translate_user_errors(f"{key}: cannot load {name}"):
        instance = create_instance()
    _validate_callable(instance, name, key)
    return UserFunction(instance, reset, create_instance)


def _load_reset_function(name: str, defense_module: ModuleType) -> Callable[[], object]:
    _, reset = _import_attribute(name, "defense.reset", defense_module)
    _validate_callable(reset, name, "defense.reset")
    duplicate_module = sys.modules.get(defense_module.__name__.removeprefix(_FILE_MODULE_PREFIX), defense_module)
    if (
        duplicate_module is not defense_module
        and getattr(duplicate_module, "__file__", None) == defense_module.__file__
    ):
        raise AuditError(
            f"defense.reset: {name} imports a second instance of {defense_module.__file__}, and would not clear the "
            "defense's state. Define it in that file, or give both keys as package.module:NAME."
        )
    return reset


def _validate_callable(value: Any, name: str, key: str) -> None:
    if not callable(value):
        raise AuditError(f"{key}: {name} is a {type(value).__name__}, which cannot be called.")


def _import_attribute(name: str, key: str, loaded_module: ModuleType | None = None) -> tuple[ModuleType, Any]:
    """A file is executed again on each call, unless it is the file of `loaded_module`."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise AuditError(f"{key}: expected FILE.py:NAME or package.module:NAME, got {name!r}.")
    with translate_user_errors(f"{key}: cannot load {name}"):
        if source.endswith(".py"):
            path = Path(source).expanduser().resolve()
            module = loaded_module if loaded_module and loaded_module.__file__ == str(path) else _import_file(path)
        else:
            _add_import_directory(Path.cwd())
            module = importlib.import_module(source)
        return module, getattr(module, attribute)


def _import_file(path: Path) -> ModuleType:
    _add_import_directory(path.parent)
    spec = importlib.util.spec_from_file_location(f"{_FILE_MODULE_PREFIX}{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _add_import_directory(directory: Path) -> None:
    """Make sibling modules importable, as Python does for a script in `directory`."""
    _added_directories.append((directory, {name.partition(".")[0] for name in sys.modules}))
    sys.path.insert(0, str(directory))


def unload_user_modules() -> None:
    """Undo the imports of the previous job, since the next one in this process may have modules of the same names."""
    while _added_directories:
        directory, preloaded_packages = _added_directories.pop()
        if str(directory) in sys.path:
            sys.path.remove(str(directory))
        local_names = {path.name.removesuffix(".py") for path in directory.glob("*")}
        for package in local_names & sys.modules.keys() - preloaded_packages:
            # A subdirectory may only share its name with an installed library, as wandb/ does.
            search_paths = getattr(sys.modules[package], "__path__", [])
            if str(directory / package) in search_paths or (directory / f"{package}.py").is_file():
                for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                    del sys.modules[name]
