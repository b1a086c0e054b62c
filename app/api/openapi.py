"""The OpenAPI document behind /docs. It is made when it is first asked for.

The handlers read their own bodies and write their own replies, so FastAPI knows only their paths and parameters.
"""

from typing import Any

import msgspec
from pydantic.json_schema import models_json_schema
from starlette.routing import compile_path

from app.api.context import WorkerState
from app.api.errors import ErrorReply, TgiErrorReply
from app.api.middleware import OPEN_PATHS, PROBE_PATHS, TGI_PATHS
from app.api.route_table import ROUTES, Form, Route
from app.api.routes.tgi import TgiBody
from app.flags import with_flags
from model.engine.model_info import ModelInfo
from model.errors import UserError

Json = dict[str, Any]

SCHEMAS = "#/components/schemas/"
STREAM = (
    "A stream is server-sent events, and its schema is that of each event's `data`. It ends with `[DONE]`, "
    "except in TGI's dialect. If the request fails after the stream has begun, the last event is the error."
)
CLIENT_ERRORS = (
    "400: bad input (422 in TGI's dialect). 401: no valid key. 403: the `Host` or `Origin` may not call. "
    "404: no such model. 408: the body came too slowly. 413: the body is too large. 429: the server is busy."
)
SERVER_ERRORS = "500: the model computed NaN for this request. 503: the server is shutting down, or its engine stopped."


class Schemas:
    """Gives references to types, and collects the definitions that they refer to."""

    def __init__(self) -> None:
        bodies = {form.body for route in ROUTES for form in route.forms if form.body}
        _, schema = models_json_schema([(body, "validation") for body in bodies], ref_template=SCHEMAS + "{model}")
        self.definitions: Json = schema["$defs"]

    def of_bodies(self, bodies: list[Any]) -> Json:
        return _any_of([{"$ref": SCHEMAS + body.__name__} for body in bodies])

    def of_replies(self, types: list[Any]) -> Json:
        schemas, definitions = msgspec.json.schema_components(types, ref_template=SCHEMAS + "{name}")
        self.definitions |= definitions
        return _any_of(list(schemas))


def _any_of(schemas: list[Json]) -> Json:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}


def complete_document(document: Json, worker: WorkerState) -> Json:
    schemas = Schemas()
    has_keys = bool(worker.settings.api_key)
    for route in ROUTES:
        _, path, _ = compile_path(route.path)
        operation = document["paths"][path][route.method.lower()]
        is_open = route.method == "GET" and bool(OPEN_PATHS.fullmatch(path))
        operation["responses"] = {"200": _success(route, schemas)} | _failures(route, is_open, schemas)
        if has_keys and not is_open:
            operation["security"] = [{"key": []}]
        _add_examples(operation, route, worker.models, schemas)
    document["components"] = {"schemas": dict(sorted(schemas.definitions.items()))}
    if has_keys:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document


def _error_types(route: Route) -> list[Any]:
    if route.path in TGI_PATHS:
        return [TgiErrorReply]
    return [TgiErrorReply if form.body is TgiBody else ErrorReply for form in route.forms]


def _success(route: Route, schemas: Schemas) -> Json:
    content = {}
    if route.text_type:
        content[route.text_type] = {"schema": {"type": "string"}}
    if replies := [reply for form in route.forms for reply in form.replies]:
        content["application/json"] = {"schema": schemas.of_replies(replies)}
    if events := [form.event for form in route.forms if form.event]:
        content["text/event-stream"] = {"schema": schemas.of_replies(events + _error_types(route))}
    return {"description": STREAM if events else "The reply.", "content": content}


def _failures(route: Route, is_open: bool, schemas: Schemas) -> Json:
    def response(description: str, types: list[Any]) -> Json:
        return {"description": description, "content": {"application/json": {"schema": schemas.of_replies(types)}}}

    if route.path in PROBE_PATHS:
        return {"503": response("The server takes no work.", list(route.forms[0].replies))}
    errors = _error_types(route)
    if is_open:
        return {"403": response("The server does not answer to this `Host`.", errors)}
    return {"4XX": response(CLIENT_ERRORS, errors), "5XX": response(SERVER_ERRORS, errors)}


def _example_for(form: Form, models: list[ModelInfo]) -> Json:
    """For the first model to which the route applies. If there is none, this raises the first model's refusal."""
    refusals = []
    for model in models:
        try:
            example = form.example(model)
        except UserError as refusal:
            refusals.append(refusal)
        else:
            return example if len(models) == 1 else {"model": model.name} | example
    raise refusals[0]


def _add_examples(operation: Json, route: Route, models: list[ModelInfo], schemas: Schemas) -> None:
    examples = []
    refusals = []
    for form in route.forms:
        try:
            examples.append((form, _example_for(form, models)))
        except UserError as refusal:
            refusals.append(with_flags(str(refusal), {"tokenizer"}))
    if not examples:
        served = "the model that is served" if len(models) == 1 else "any of the models that are served"
        operation["summary"] += " (does not apply here)"
        operation["description"] += f"\n\n**This route does not apply to {served}.** {refusals[0]}"
    if route.method == "POST":
        content = {"schema": schemas.of_bodies([form.body for form in route.forms])}
        if examples:
            content["examples"] = {_dialect_of(form): {"value": example} for form, example in examples}
        operation["requestBody"] = {"required": True, "content": {"application/json": content}}
    elif examples:
        for parameter in operation.get("parameters", []):  # each names a model
            parameter["example"] = examples[0][1].get("model", models[0].name)


def _dialect_of(form: Form) -> str:
    return "In TGI's dialect" if form.body is TgiBody else "Example"
