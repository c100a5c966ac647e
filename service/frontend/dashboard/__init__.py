"""The page at `/`. It is one document that loads nothing, and gets all that it shows from the public API."""

import base64
import hashlib
from importlib.resources import files

from fastapi.responses import HTMLResponse

__all__ = ["page"]

_SCRIPTS = ("common.js", "live.js", "upload.js", "trial.js", "main.js")


def page() -> HTMLResponse:
    folder = files(__name__)
    script = "".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    document = (folder / "index.html").read_text("utf-8")
    document = document.replace("/* style */", (folder / "style.css").read_text("utf-8")).replace(
        "/* script */", script
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; "
        "connect-src 'self'; frame-src blob:; frame-ancestors 'self'; base-uri 'none'; form-action 'none'"
    )
    return HTMLResponse(document, headers={"Content-Security-Policy": policy, "Cache-Control": "no-cache"})
