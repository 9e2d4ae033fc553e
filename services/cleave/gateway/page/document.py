"""The page as one document, with a policy that lets nothing run but its own script and style."""

import base64
import hashlib
from functools import cache
from importlib import resources

from starlette.responses import HTMLResponse

_SCRIPTS = ("elements", "models", "members", "cache", "plots", "requests", "chat", "main")


def page_response(status: int = 200) -> HTMLResponse:
    """It holds no data, so a browser without a key gets it too, with status 401, and is asked for one there."""
    html, policy = _document()
    headers = {
        "content-security-policy": policy,
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-store",
    }
    return HTMLResponse(html, status, headers | ({"www-authenticate": "Bearer"} if status == 401 else {}))


@cache
def _document() -> tuple[str, str]:
    # Inlined, because a browser sends no API key with its requests for scripts and styles.
    style = _read("style.css")
    script = "\n".join(_read(f"{part}.js") for part in _SCRIPTS)
    html = _read("index.html").replace("<style></style>", f"<style>{style}</style>")
    html = html.replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return html, policy


def _read(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
