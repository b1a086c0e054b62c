"""Who may call the server: its API keys, the names that it answers to, and the web pages that may use it."""

import difflib
import hashlib
import hmac
import ipaddress
import os
from urllib.parse import urlsplit

from app.settings import ServerSettings
from model.errors import UserError

KEY_VARIABLE = "GPT2_API_KEY"
ANY = "*"
DEFAULT_PORTS = {"http": 80, "https": 443}


def check_access_settings(settings: ServerSettings) -> None:
    """Refuses settings that were meant to guard the server, and would not."""
    if not all(key.strip() for key in settings.api_key or ()):
        raise UserError("An --api-key is empty, and would guard nothing: give a real one, or leave the flag out.")
    if not settings.api_key:
        if KEY_VARIABLE in os.environ:
            raise UserError(f"{KEY_VARIABLE} is empty, and would guard nothing: give a real key, or unset it.")
        ours = [name for name in os.environ if name.upper().replace("_", "").startswith("GPT2")]
        for name in ours:
            if difflib.SequenceMatcher(None, name.upper(), KEY_VARIABLE).ratio() > 0.85:
                raise UserError(
                    f"{name} is not a setting, and would guard nothing: call it {KEY_VARIABLE}, or unset it."
                )
    AccessRules(settings, settings.host)


def host_name(authority: str) -> str:
    """The name or address in a `Host` header or a URL, without its port. Empty if it is malformed."""
    try:
        return (urlsplit(authority if "://" in authority else f"//{authority}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def is_loopback(name: str) -> bool:
    if name == "localhost" or name.endswith(".localhost"):
        return True
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def as_origin(url: str) -> str:
    """The origin of a URL as a browser sends it: in lower case, with no path and no default port."""
    if url in (ANY, "null"):
        return url
    try:
        parts = urlsplit(url.strip().lower())
        port = parts.port
    except ValueError:
        parts = port = None  # type: ignore[assignment]
    if not (parts and parts.scheme and parts.hostname):
        raise UserError(
            f"--cors-origin {url!r} is not an origin: write it as https://app.example or http://localhost:3000."
        )
    netloc = parts.netloc.removesuffix(f":{port}") if port == DEFAULT_PORTS.get(parts.scheme) else parts.netloc
    return f"{parts.scheme}://{netloc}"


class AccessRules:
    def __init__(self, settings: ServerSettings, bound_address: str) -> None:
        self.origins = [as_origin(url) for url in settings.cors_origin or ()]
        # Digests are all of one length, so comparing them takes the same time for any guess.
        self.key_digests = [hashlib.sha256(os.fsencode(key.strip())).digest() for key in settings.api_key or ()]
        allowed = settings.allowed_host or []
        self.host_names = {host_name(name) for name in [*allowed, settings.host]} - {"", "0.0.0.0", "::"}
        self.checks_host = (bool(allowed) or is_loopback(bound_address)) and ANY not in allowed

    def allows_host(self, header: str | None) -> bool:
        """A page on the web can point its own name at 127.0.0.1. Its requests then come with that name."""
        if not self.checks_host or not header:
            return True
        name = host_name(header)
        return name in self.host_names or is_loopback(name)

    def allows_origin(self, origin: str) -> bool:
        return origin in self.origins or ANY in self.origins

    def tenant_of(self, authorization: str) -> bytes | None:
        """What tells this caller's cached prefixes from those of others. None if the key is wrong."""
        if not self.key_digests:
            return b""
        scheme, _, key = authorization.partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        matches = sum(hmac.compare_digest(digest, known) for known in self.key_digests)
        return digest if matches and scheme.lower() == "bearer" else None
