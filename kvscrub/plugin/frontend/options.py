"""The options that the routes take, and how they are read from a request.

FastAPI does not read them for us. It would take a body of any size before it checks the admin key,
refuse the content type of `curl -d`, and repeat a bad value in its error. Any value may be a salt.
"""

import json
from typing import ClassVar, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, Field, ValidationError

from kvscrub.plugin.frontend.arguments import MOST_REASON_CHARACTERS

MOST_BODY_MIB = 1
_MOST_BODY_BYTES = MOST_BODY_MIB * 2**20

T = TypeVar("T", bound="_Options")


class _Options(BaseModel, extra="forbid"):
    usage: ClassVar[str]

    @classmethod
    def openapi(cls) -> dict[str, object]:
        """Return the part of a route's OpenAPI operation that describes these options."""
        schema = cls.model_json_schema()
        content = {"application/json": {"schema": schema}}
        return {"requestBody": {"required": "required" in schema, "content": content}}

    @classmethod
    async def read(cls: type[T], request: Request) -> T:
        """Read the options from the query and the JSON body, whatever its content type."""
        text = (await read_body(request)).strip() or "{}"
        try:
            # Objects become tuples of pairs, so that a repeated key is not lost.
            body = json.loads(text, object_pairs_hook=tuple)
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, tuple):
            raise HTTPException(400, cls.usage)
        given = [*request.query_params.multi_items(), *body]
        options = dict(given)
        # pydantic would block the event loop while it makes an error for each unknown key.
        if not options.keys() <= cls.model_fields.keys():
            raise HTTPException(400, cls.usage)
        if len(given) > len(options):
            raise HTTPException(400, "an option is given twice")
        try:
            return cls.model_validate(options)
        except ValidationError:
            raise HTTPException(400, cls.usage) from None


class ResetOptions(_Options):
    usage = 'the only option is abort, true or false, as in {"abort": true}'

    abort: bool = Field(default=False, description="Abort the requests that are running.")


class AuditOptions(_Options):
    usage = 'the body must be JSON with a salt that is not empty: {"cache_salt": "..."}'

    cache_salt: str = Field(min_length=1, description="The salt of the tenant's requests.")


class ForgetOptions(AuditOptions):
    usage = (
        'the body must be JSON with a salt that is not empty, as in {"cache_salt": "..."}, and the '
        "only other options are abort, true or false, and reason, a text of at most "
        f"{MOST_REASON_CHARACTERS} characters"
    )

    abort: bool = Field(default=False, description="Abort the tenant's unfinished requests.")
    reason: str | None = Field(
        default=None,
        max_length=MOST_REASON_CHARACTERS,
        description="Goes into the receipt and the log, such as a ticket's number.",
    )


async def read_body(request: Request) -> bytearray:
    """Refuse a salt in the URL, and stop reading as soon as the body is known to be too large."""
    if "cache_salt" in request.query_params:
        raise HTTPException(400, "send cache_salt in the body of a POST, because URLs are logged")
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        _check_size(len(body) + len(chunk))
        body += chunk
    return body


def _check_size(size: int) -> None:
    if size > _MOST_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than {MOST_BODY_MIB} MiB")
