"""An analysis as JSON, as text for a terminal, and as one self-contained HTML page."""

from detection.report.data import to_json
from detection.report.page import to_html
from detection.report.text import to_text

__all__ = ["to_html", "to_json", "to_text"]
