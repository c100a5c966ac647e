"""Who may do what: keys on both transports, and the rules that keep other sites' pages out."""

import base64
import hashlib
import hmac
import ipaddress
from enum import IntEnum

from service.errors import Forbidden, Unauthorized, quote
from service.settings import Settings


class Role(IntEnum):
    ANYONE = 0
    USER = 1
    """May infer and read."""
    ADMIN = 2


class Access:
    def __init__(self, settings: Settings) -> None:
        keys = ((settings.api_key, Role.USER), (settings.admin_key, Role.ADMIN))
        self._keys = [(_digest(key.get_secret_value().encode()), role) for key, role in keys if key]
        self._any_host = bool(self._keys) or settings.allow_anonymous
        self._known_host = b"localhost"

    def check_key(self, needed: Role, authorization: bytes | None) -> None:
        if not self._keys or needed is Role.ANYONE:
            return
        if authorization is None:
            raise Unauthorized("this server needs a key; send the header 'Authorization: Bearer KEY'")
        # Digests have one length, and every key is compared, so the time taken says nothing about any key.
        offered = _digest(_key_in(authorization))
        role = max(role if hmac.compare_digest(offered, key) else Role.ANYONE for key, role in self._keys)
        if role is Role.ANYONE:
            raise Unauthorized("the key is wrong; send it as 'Authorization: Bearer KEY', or as a Basic password")
        if role < needed:
            raise Forbidden("this key may only infer and read; changing models takes the server's FUSELINE_ADMIN_KEY")

    def check_browser(self, method: str, headers: dict[bytes, bytes]) -> None:
        """Refuse what a page from another site can make a browser send."""
        host = headers.get(b"host", self._known_host)
        if not self._any_host and host != self._known_host:
            # A site can point its own name at 127.0.0.1, and its pages then count as the same origin.
            if not _is_local_name(name := host.decode("latin-1")):
                raise Forbidden(
                    f"a server without keys answers only to localhost or an IP address, not {quote(name)}; "
                    "set FUSELINE_ADMIN_KEY, or start it with --allow-anonymous"
                )
            self._known_host = host
        origin = headers.get(b"origin")
        if origin is None or method in ("GET", "HEAD") or headers.get(b"sec-fetch-site") == b"same-origin":
            return
        if origin.partition(b"://")[2].lower() != host.lower():
            raise Forbidden(f"pages from {quote(origin.decode('latin-1'))} may not use this server; call it directly")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _key_in(authorization: bytes) -> bytes:
    scheme, _, value = authorization.strip().partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    if scheme.lower() == b"basic":
        try:
            user, _, password = base64.b64decode(value).partition(b":")
        except ValueError:
            return b""
        return password or user
    return b""


def _is_local_name(host: str) -> bool:
    name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower().rstrip(".")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True
