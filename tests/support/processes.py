"""Start Python as a user would."""

import os
import subprocess
import sys


def python(*arguments, cwd=None, **environment):
    clean = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run(
        [sys.executable, *arguments], env=clean | environment, cwd=cwd, capture_output=True, text=True
    )
