"""The main program of a helper in the compile farm. Its one argument is a socket to its parent."""

import contextlib
import os
import sys
from multiprocessing.connection import Connection

from gpu_runtime.errors import BuildFailed


def main() -> None:
    parent = Connection(int(sys.argv[1]))
    with contextlib.suppress(EOFError, OSError):
        while True:
            compiler, program = parent.recv()
            try:
                result = compiler(program)
            except BuildFailed as failure:
                result = failure
            parent.send(result)
    os._exit(0)


if __name__ == "__main__":
    main()
