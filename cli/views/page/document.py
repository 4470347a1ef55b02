"""The page's one HTML document, which holds its style and scripts and so asks for nothing else."""

import base64
import secrets
from collections.abc import Mapping
from importlib.resources import files
from string import Template

import orjson

BEGINNING = "<!doctype html>\n<!-- explog report -->\n"


def document(data: Mapping[str, object] | None = None) -> str:
    """Return a report with this data, each part under its id. Without any, it asks a server."""
    folder = files(__package__)
    scripts = sorted(folder.joinpath("scripts").iterdir(), key=lambda script: script.name)
    modules = {
        script.name: data_address(
            "text/javascript", script.read_bytes() + f"//# sourceURL={script.name}".encode()
        )
        for script in scripts
    }
    parts = (
        f'<script id="{name}" type="application/json">{_embedded(value)}</script>'
        for name, value in (data or {}).items()
    )
    return BEGINNING + Template(folder.joinpath("page.html").read_text("utf-8")).substitute(
        nonce=secrets.token_hex(16),
        origin="" if data else "'self'",
        style=folder.joinpath("page.css").read_text("utf-8"),
        data="\n".join(parts),
        library=folder.joinpath("vendor").joinpath("uPlot.iife.min.js").read_text("utf-8"),
        modules=_embedded({"imports": modules}),
    )


def data_address(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _embedded(value: object) -> str:
    # With no "<" in it, nothing in the JSON can end its script element.
    return orjson.dumps(value).decode().replace("<", "\\u003c")
