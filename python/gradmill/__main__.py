"""The `gradmill` command, which the native module implements."""

import signal
import sys

from . import _native


def main() -> None:
    # No Python code runs from here on, so Python's own handler would never be called.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main([sys.executable, "-P", "-m", "gradmill"], sys.argv[1:]))


if __name__ == "__main__":
    main()
