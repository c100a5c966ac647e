"""The page at `/`. It is one document that loads nothing, and gets all that it shows from the public API."""

import base64
import hashlib
import json
from importlib.resources import files
from typing import get_args

from fastapi.responses import HTMLResponse

from planner.options import Precision, Task
from service.model_files import hub_layout
from service.model_files.files import MAX_FILES, NAME_ADVICE, NAME_PATTERN

__all__ = ["page"]

_SCRIPTS = (
    *("common", "server", "live", "overview"),
    *("upload/files", "upload/options", "upload/progress"),
    *("trial/form", "trial/values", "trial/tensors", "trial/outputs", "trial/tasks", "trial/generation"),
    *("detail", "main"),
)
"""They are joined into one module, in this order."""
_RULES = {
    "choices": {"precision": get_args(Precision), "task": get_args(Task)},
    "companion": hub_layout.COMPANION.pattern,
    "usualModels": hub_layout.USUAL,
    "mergedDecoders": hub_layout.MERGED_DECODER,
    "mostFiles": MAX_FILES,
    "name": NAME_PATTERN,
    "nameAdvice": NAME_ADVICE,
}
"""What the scripts must know to upload as `fuseline upload` does."""


def page() -> HTMLResponse:
    folder = files(__name__)
    script = f"const RULES = {json.dumps(_RULES)};\n"
    script += "\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    document = (folder / "index.html").read_text("utf-8")
    document = document.replace("/* style */", (folder / "style.css").read_text("utf-8")).replace(
        "/* script */", script
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data: blob:; "
        "connect-src 'self'; frame-src blob:; frame-ancestors 'self'; base-uri 'none'; form-action 'none'"
    )
    return HTMLResponse(document, headers={"Content-Security-Policy": policy, "Cache-Control": "no-cache"})
