from pathlib import Path

import blackbox_audit


def test_only_the_command_line_changes_the_allocator():
    package_directory = Path(blackbox_audit.__file__).parent
    paths = {
        path.relative_to(package_directory).as_posix()
        for path in package_directory.rglob("*.py")
        if any(name in path.read_text(encoding="utf-8") for name in ("set_malloc_thresholds", "mallopt"))
    }
    assert {path for path in paths if not path.startswith("cli/")} == {"torch_utils/allocator.py"}
