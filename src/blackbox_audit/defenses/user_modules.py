"""Discovery of the `nn.Module` instances that a user's callable references."""

import inspect
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

# Limits of the search, because a callable may also reference a dataset or a query history.
MAX_SEARCH_DEPTH = 8
MAX_CONTAINER_ITEMS = 256
MAX_VISITED_OBJECTS = 100_000

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def unwrap_callable(function: Callable[..., Any]) -> object:
    """Remove every `partial` around `function`, and replace a bound method with its instance."""
    while isinstance(function, partial):
        function = function.func
    return function.__self__ if isinstance(function, MethodType) else function


def get_primary_module(function: Callable[..., Any]) -> nn.Module | None:
    """Return the module that `function` is, or is a bound method or a partial of."""
    instance = unwrap_callable(function)
    return instance if isinstance(instance, nn.Module) else None


def find_referenced_modules(function: Callable[..., Any]) -> list[nn.Module]:
    """Search the attributes, containers, closures, default arguments and globals of `function`, breadth first."""
    visited_objects: dict[int, Any] = {id(function): function}
    queue: deque[tuple[Any, int]] = deque([(function, 0)])
    while queue and len(visited_objects) < MAX_VISITED_OBJECTS:
        value, depth = queue.popleft()
        for referent in _iterate_referents(value):
            if id(referent) not in visited_objects and not issubclass(
                type(referent), str | int | float | Tensor | ModuleType
            ):
                visited_objects[id(referent)] = referent
                if depth < MAX_SEARCH_DEPTH:
                    queue.append((referent, depth + 1))
    modules = [value for value in visited_objects.values() if issubclass(type(value), nn.Module)]
    child_ids = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in child_ids]


def _iterate_referents(value: Any) -> Iterator[Any]:
    """Yield the objects that `value` references, without running a user-defined property or `__getattr__`."""
    value_type = type(value)
    if value_type is FunctionType:
        yield from _iterate_function_referents(value)
    elif value_type is MethodType:
        yield from (value.__self__, value.__func__)
    elif issubclass(value_type, dict):
        yield from list(islice(dict.values(value), MAX_CONTAINER_ITEMS))
    elif issubclass(value_type, list | tuple | set | frozenset | deque):
        yield from list(islice(value, MAX_CONTAINER_ITEMS))
    elif issubclass(value_type, type):
        if not _is_library_class(value):
            yield from (*vars(value).values(), *value.__bases__)
    else:
        yield value_type
        with suppress(AttributeError):
            yield from list(object.__getattribute__(value, "__dict__").values())
        # Slots, which include `func`, `args` and `keywords` of a partial, and `__func__` of a static method.
        for base in value_type.__mro__:
            for descriptor in vars(base).values():
                if type(descriptor) is MemberDescriptorType:
                    with suppress(AttributeError):
                        yield descriptor.__get__(value)


def _iterate_function_referents(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__, function.__dict__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            yield cell.cell_contents
    names = _collect_names(function.__code__)
    is_library_function = function.__code__.co_filename.startswith(_LIBRARY_DIRECTORIES)
    for value in (function.__globals__[name] for name in names & function.__globals__.keys()):
        if not is_library_function or issubclass(type(value), nn.Module):
            yield value
        if type(value) is ModuleType and not is_library_function:  # as in `models.network(images)`
            yield from (vars(value)[name] for name in names & vars(value).keys())


def _collect_names(code: CodeType) -> set[str]:
    nested_names = (_collect_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested_names)


def _is_library_class(class_object: type) -> bool:
    return str(getattr(inspect.getmodule(class_object), "__file__", "")).startswith(_LIBRARY_DIRECTORIES)
