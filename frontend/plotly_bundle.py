"""The copy of plotly.js that the plotly package ships."""

import gzip
import re
from functools import cache
from importlib import metadata, resources


def source() -> bytes:
    return (resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()


@cache
def compressed() -> bytes:
    return gzip.compress(source(), compresslevel=4)


@cache
def version() -> str:
    return metadata.version("plotly")


@cache
def style_ids() -> list[str]:
    """The bundle adds inline stylesheets, which the policy forbids, unless these ids are taken."""
    hashed = re.findall(rb'getElementById\("([0-9a-f]{64})"\)', source())
    return ["plotly.js-style-global", *(name.decode() for name in hashed)]
