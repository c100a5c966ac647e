import os
import sys
from pathlib import Path

from service.cli import main

# Child processes do not look in the current folder, so one that holds an uninstalled checkout is passed on to them.
if Path(__file__).parents[1] == Path.cwd():
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")]))

sys.exit(main())
