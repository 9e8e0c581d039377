"""`python tests/support/stand_in COMMAND...` runs a command on the stand-in drivers, and prints its counts."""

import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from support import stand_in

if len(sys.argv) < 2:
    sys.exit(__doc__)
with stand_in.counted() as counts:
    status = subprocess.call(sys.argv[1:], env=os.environ | stand_in.environment())
print(f"stand-in: {counts}", file=sys.stderr)
sys.exit(status if status >= 0 else 128 - status)
