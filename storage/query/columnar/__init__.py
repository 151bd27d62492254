"""Column storage with numpy and Arrow, for queries that no index serves.

Both libraries are slow to import, and most processes never need them. Import a module that needs
them lazily, and `await load_array_libraries()` before its first use. This file imports neither.
"""

import asyncio
from importlib import import_module

_imported_modules: set[str] = set()


async def load_array_libraries(*dependent_modules: str) -> None:
    """Import numpy, Arrow and `dependent_modules` in a thread, so the event loop is not blocked."""
    # Arrow imports `numpy.ma` when it first converts a numpy array.
    for module_name in "numpy.ma", "pyarrow.compute", *dependent_modules:
        if module_name not in _imported_modules:
            await asyncio.to_thread(import_module, module_name)
            _imported_modules.add(module_name)
