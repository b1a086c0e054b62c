"""What surrounds every request: an id, the checks on who may call, its share of memory, and a line in the log."""

import re
import secrets
import time

import msgspec
from fastapi.middleware.cors import CORSMiddleware
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api.access import AccessRules
from app.api.context import RequestContext, WorkerState
from app.api.engine_client import UnavailableError
from app.api.errors import HttpError, error_response
from app.api.memory_budget import MemoryReservation
from app.logs import log
from model.errors import UserError

REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
LOGGABLE_NAME = re.compile(r"[A-Za-z0-9_.:/\[\]-]{1,100}")
OPEN_PATHS = re.compile(r"/(health|ping|metrics|docs/?|openapi\.json|static/.*|static-offline-docs/.*)?")
PROBE_PATHS = ("/health", "/ping")  # a load balancer calls these by whatever address it has
TGI_PATHS = ("/", "/generate_stream")
BUFFERED_BYTES = 65_536  # a connection holds this much of a reply without making its route wait


class Cors(CORSMiddleware):
    """Leaves an origin that is not allowed to `RequestMiddleware`, which says why, in the reply and in the log."""

    def __init__(self, app: ASGIApp, rules: AccessRules) -> None:
        super().__init__(app, rules.origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After", "X-Request-Id"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin")
        app = self.app if origin and not self.is_allowed_origin(origin) else super().__call__
        await app(scope, receive, send)


def _forbidden(header: str, value: str, flag: str) -> HttpError:
    shown = value if LOGGABLE_NAME.fullmatch(value) else "(malformed)"
    log.warning("Refused a request with the %s %s. If that is yours, name it with %s.", header, shown, flag)
    return HttpError(403, f"This `{header}` may not call the server: see {flag}.")


class RequestMiddleware:
    """Plain ASGI middleware: Starlette's friendlier kind slows streams, and hides a client's leaving."""

    def __init__(self, app: ASGIApp, worker: WorkerState, rules: AccessRules) -> None:
        self.app = app
        self.worker = worker
        self.rules = rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        offered_id = headers.get("x-request-id", "")
        context = scope["context"] = RequestContext(
            worker=self.worker,
            engine=self.worker.engines[0],
            id=offered_id if REQUEST_ID.fullmatch(offered_id) else secrets.token_hex(12),
            arrived_at=time.monotonic(),
            memory=MemoryReservation(self.worker.budget),
            is_tgi=scope["path"] in TGI_PATHS,
        )
        host_is_allowed = scope["path"] in PROBE_PATHS or self.rules.allows_host(headers.get("host"))
        if host_is_allowed and scope["method"] in ("GET", "HEAD") and OPEN_PATHS.fullmatch(scope["path"]):
            await self.app(scope, receive, send)
            return
        status = 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", context.id.encode())]
            elif not message.get("more_body") and len(message.get("body", b"")) > BUFFERED_BYTES:
                # Sending an empty last message waits for the client to take this one, so the memory stays reserved.
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
            await send(message)

        try:
            if not host_is_allowed:
                raise _forbidden("Host", headers["host"], "--allowed-host")
            self._admit(context, headers)
        except UserError as error:
            app: ASGIApp = error_response(context, error)
        else:
            app = self.app
        self.worker.open_requests += 1
        try:
            await app(scope, receive, send_with_id)
        finally:
            self.worker.open_requests -= 1
            context.memory.release()
            self._log(context, scope, status)
            context.generation = None  # the connection keeps the scope until its next request

    def _admit(self, context: RequestContext, headers: Headers) -> None:
        # Bodies of any content type are accepted, so any page on the web could post here without asking first.
        origin = headers.get("origin")
        if origin and not self.rules.allows_origin(origin):
            is_own = origin.partition("://")[2] == headers.get("host") or headers.get("sec-fetch-site") == "same-origin"
            if not is_own:
                raise _forbidden("Origin", origin, "--cors-origin")
        tenant = self.rules.tenant_of(headers.get("authorization", ""))
        if tenant is None:
            raise HttpError(401, "Send a valid API key, as `Authorization: Bearer KEY`.")
        context.tenant = tenant
        if self.worker.draining:
            raise UnavailableError("The server is shutting down.")

    def _log(self, context: RequestContext, scope: Scope, status: int) -> None:
        """Of what the client sent, this line has only a well-formed request id."""
        fields = {
            "request_id": context.id,
            "route": getattr(scope.get("route"), "path", "-"),
            "status": context.error_status if context.error_status and status == 200 else status,
            "ms": round(1000 * (time.monotonic() - context.arrived_at), 1),
        }
        if len(self.worker.engines) > 1:
            fields["model"] = context.model.name
        if usage := context.generation.usage() if context.generation else context.usage:
            fields |= msgspec.structs.asdict(usage)
        log.info("request", extra={"fields": fields})
