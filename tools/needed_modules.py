"""Prints the files of Python's library that the examiner and the gateway need, for scripts/build-tools-image.

The image leaves out the rest, because every file in it is one more to look at when a clone is examined.
"""

import importlib
import os
import sys

# The library imports these only on first use, to print help or a traceback.
IMPORTED_LATE = ["locale", "shutil", "textwrap", "traceback", "linecache"]
PROGRAMS = ["sandpool_examine.cli", "sandpool_examine.scanner", "sandpool_gateway.cli", "sandpool_gateway.start"]

for name in PROGRAMS + IMPORTED_LATE:
    importlib.import_module(name)

library = os.path.dirname(os.__file__) + "/"
files = {getattr(module, "__file__", None) or "" for module in sys.modules.values()}
for file in sorted(files):
    if file.startswith(library):
        print(file.removeprefix(library))
