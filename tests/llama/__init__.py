"""These tests start programs and hosts as those of the command line do. A bare `conftest` is theirs."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "cli"))
