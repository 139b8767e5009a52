"""Self-contained HTML pages: no script, and nothing to fetch."""

import struct
from base64 import b64encode
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from lightning_atlas import __version__
from lightning_atlas.reporting.style import DPI

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CSS_PIXELS_PER_INCH = 96


class Picture(NamedTuple):
    source: str
    width: int
    height: int
    caption: str


def picture(png: bytes, caption: str) -> list[Picture]:
    """An embedded image, sized so that its lettering matches the others'. Nothing, if no PNG."""
    if not png.startswith(_PNG_SIGNATURE) or len(png) < 24:
        return []
    width, height = (
        round(n * _CSS_PIXELS_PER_INCH / DPI) for n in struct.unpack(">II", png[16:24])
    )
    return [Picture(f"data:image/png;base64,{b64encode(png).decode()}", width, height, caption)]


def render(template: str, **content: Any) -> str:
    environment = Environment(
        loader=PackageLoader("lightning_atlas.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(version=__version__, **content)
