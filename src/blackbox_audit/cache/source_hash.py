"""The hash of the code that a stage can run: its module and that module's transitive imports in this package."""

import ast
import hashlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]

# These modules only select a stage's function and arguments, both of which are already part of its key.
_EXCLUDED_MODULES = {
    "blackbox_audit",
    "blackbox_audit.adversaries.registry",
    "blackbox_audit.attacks.registry",
    "blackbox_audit.config.attacks",
    "blackbox_audit.config.loading",
    "blackbox_audit.config.plan",
    "blackbox_audit.config.schema",
}


@cache
def compute_source_hash(module: str) -> str:
    digest = hashlib.sha256()
    for name in sorted(find_transitive_imports(module)):
        digest.update(hashlib.sha256(read_sources()[name]).digest())
    return digest.hexdigest()


@cache
def read_sources() -> dict[str, bytes]:
    """Map module names to source. Cached, so that a file edited during a sweep does not rekey already loaded code."""
    sources = {}
    for path in _PACKAGE_DIRECTORY.rglob("*.py"):
        name = ".".join(path.relative_to(_PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")
        if name not in _EXCLUDED_MODULES:
            sources[name] = path.read_bytes()
    return sources


def find_transitive_imports(module: str) -> set[str]:
    """Return the hashed modules that `module` imports directly or indirectly, including `module` itself."""
    visited_modules: set[str] = set()
    pending_modules = {module} & read_sources().keys()
    while pending_modules:
        visited_modules |= pending_modules
        pending_modules = {
            imported_module for name in pending_modules for imported_module in _find_direct_imports(name)
        } - visited_modules
    return visited_modules


@cache
def _find_direct_imports(module: str) -> set[str]:
    return set(_iterate_imported_names(ast.parse(read_sources()[module]))) & read_sources().keys()


def _iterate_imported_names(node: ast.AST) -> Iterator[str]:
    """Include imports inside functions, but not those under TYPE_CHECKING. Ruff forbids relative imports."""
    match node:
        case ast.Import(names=aliases):
            yield from (alias.name for alias in aliases)
        case ast.ImportFrom(module=str(module), names=aliases):
            yield from (module, *(f"{module}.{alias.name}" for alias in aliases))
        case ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=[]):
            return
    for child in ast.iter_child_nodes(node):
        yield from _iterate_imported_names(child)
