"""Where the bundled data lies: at the top of a checkout, or inside `resihp` in a wheel."""

from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_INSTALLED = _ROOT / "resihp" / "fixtures"

FIXTURES_DIR = _INSTALLED if _INSTALLED.is_dir() else _ROOT / "fixtures"
