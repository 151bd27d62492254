"""Errors that are reported to a client or an operator. Any other exception is an internal error."""

from typing import Any, ClassVar, Self


class ApiError(Exception):
    """An error with a public code, and a message that states the cause and the remedy.

    `details` are returned to the client in the GraphQL error's `extensions`.
    """

    code: ClassVar[str]
    # Whether the error aborts the whole request instead of failing one field.
    is_fatal = False

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.details = details

    @property
    def extensions(self) -> dict[str, Any]:
        return {"code": self.code, **self.details}

    def prepend_path(self, *segments: str | int) -> Self:
        """Prepend `segments` to the path of the invalid input field, and return this error."""
        if self.is_fatal:
            return self
        path = [str(segment) for segment in segments]
        if self.details.get("field"):
            path.append(self.details["field"])
        self.details["field"] = ".".join(path)
        return self

    def __str__(self) -> str:
        field = self.details.get("field")
        if field:
            return f"{field}: {self.message}"
        return self.message


class UnauthenticatedError(ApiError):
    """The credential is missing, invalid, expired or revoked."""

    code = "UNAUTHENTICATED"
    is_fatal = True


class ForbiddenError(ApiError):
    """The caller is authenticated, but lacks permission for the operation."""

    code = "FORBIDDEN"


class NotFoundError(ApiError):
    """The requested item does not exist, or is not visible to the caller."""

    code = "NOT_FOUND"


class UnknownOrgError(NotFoundError):
    """No org has the slug `slug`."""

    def __init__(self, slug: str) -> None:
        super().__init__(f"There is no org {slug!r}. `salesgraph org list` shows those that exist.")
        self.slug = slug


class BadInputError(ApiError):
    """An argument, input field or request parameter is invalid."""

    code = "BAD_USER_INPUT"


class AlreadyExistsError(ApiError):
    """An ID or a unique value is already in use."""

    code = "ALREADY_EXISTS"


class VersionConflictError(ApiError):
    """The record's version differs from `expectedVersion`."""

    code = "VERSION_CONFLICT"


class HasDependentsError(ApiError):
    """Other records depend on the record, which prevents the write."""

    code = "HAS_DEPENDENTS"


class LimitExceededError(ApiError):
    """A resource limit was exceeded."""

    code = "LIMIT_EXCEEDED"


class RequestLimitExceededError(LimitExceededError):
    """A per-request limit was exceeded, so none of the request's other fields can continue."""

    is_fatal = True


class RateLimitedError(ApiError):
    """The caller has exceeded the request rate limit."""

    code = "RATE_LIMITED"
    is_fatal = True


class CursorExpiredError(ApiError):
    """The cursor can no longer be resumed, so the client must restart without it."""

    code = "CURSOR_EXPIRED"


class UnavailableError(ApiError):
    """The database or another dependency cannot serve the request now."""

    code = "UNAVAILABLE"
    is_fatal = True


# Appended to each error about a custom name that a built-in type or field also has.
RENAMING_HINT = 'If it has stored data, see "Name collisions" in docs/extending.md.'


class UnknownModelError(UnavailableError):
    """The org has record types or fields that this process's model does not declare."""


class NewerFormatError(UnavailableError):
    """The data was written by a later release."""


class IncompleteOrgError(UnavailableError):
    """The org `slug` is being written by `command`, which is "import" or "restore"."""

    def __init__(self, slug: str, command: str) -> None:
        command_line = f"salesgraph {command} FILE --org {slug}"
        if command == "import":
            command_line += " --create"
        super().__init__(
            f"The org {slug!r} is incomplete, because `{command_line}` has not finished. "
            "If that command was interrupted, run it again."
        )


class EmbeddedServerError(Exception):
    """The embedded server could not be installed, started or stopped. Shown to the operator."""


class prefix_error_path:
    """A context manager that prepends `segments` to the input path of any `ApiError` raised in it.

    It is a class because `@contextmanager` has several times the overhead.
    """

    __slots__ = ("_segments",)

    def __init__(self, *segments: str | int) -> None:
        self._segments = segments

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, ApiError):
            error.prepend_path(*self._segments)


def quote_value(value: object) -> str:
    """Return the `repr` of a user's `value` for an error message, truncated to 80 characters."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
