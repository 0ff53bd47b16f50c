"""`python -m vramp`, which becomes the native command."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from vramp import _core


def main() -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(Path(_core.__file__).parent / "bin" / "vramp", ["vramp", *sys.argv[1:]])


if __name__ == "__main__":
    main()
