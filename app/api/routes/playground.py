"""The playground's page and files."""

from pathlib import Path
from typing import Any

from fastapi import Request, Response
from fastapi.staticfiles import StaticFiles


class PlaygroundFiles(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers["Content-Security-Policy"] = "default-src 'self'; frame-ancestors 'none'"
        response.headers["Cache-Control"] = "no-cache"  # or an upgrade would mix old modules with new
        return response


FILES = PlaygroundFiles(directory=Path(__file__).parents[2] / "playground")


async def playground(request: Request) -> Response:
    """The playground."""
    return await FILES.get_response("index.html", request.scope)
