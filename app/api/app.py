"""The application that serves the routes."""

from functools import cache
from importlib.metadata import version

from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from app.api.access import AccessRules
from app.api.context import WorkerState
from app.api.errors import handle_error
from app.api.middleware import Cors, RequestMiddleware
from app.api.openapi import complete_document
from app.api.route_table import ROUTES
from app.api.routes import playground
from model.errors import UserError


def create_app(worker: WorkerState) -> ASGIApp:
    api = FastAPIOffline(
        title="gpt2-server",
        version=version("gpt2-server"),
        redoc_url=None,
        exception_handlers={UserError: handle_error, HTTPException: handle_error},
    )
    for route in ROUTES:
        api.add_api_route(route.path, route.handler, methods=[route.method])
    api.mount("/static", playground.FILES)
    routes_only = api.openapi
    api.openapi = cache(lambda: complete_document(routes_only(), worker))  # type: ignore[method-assign]

    rules = AccessRules(worker.settings, worker.bound_address)
    app = RequestMiddleware(api, worker, rules)
    return Cors(app, rules) if rules.origins else app
