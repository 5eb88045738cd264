"""Errors that are sent to an HTTP client, in OpenAI's format."""

import logging
import traceback
from collections.abc import Mapping

from everlearn.errors import InputError

log = logging.getLogger(__name__)

# The library ends these errors with advice about a flag, which a client cannot pass. The key is `InputError.argument`.
_ADVICE_FOR_CLIENTS = {"top": "Leave out top.", "max_length": "Send fewer or shorter tools."}


class APIError(Exception):
    """An error response. Its message may quote the request, so it goes to the client and never to a log."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(code)
        self.status = status
        error_type = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": error_type, "param": param, "code": code}}

    def renamed(self, names: Mapping[str, str]) -> "APIError":
        """Return the error as it reads in an API that has other names for some parameters."""
        error = self.body["error"]
        if (old := (error["param"] or "").partition(".")[0]) not in names:
            return self
        message = str(error["message"]).replace(str(error["param"]), names[old], 1)
        return APIError(self.status, str(error["code"]), message, names[old])


def to_api_error(error: Exception) -> APIError:
    """Convert any exception into an error response. An unexpected one is logged, and gets status 500."""
    if isinstance(error, APIError):
        return error
    if isinstance(error, InputError):
        return APIError(400, "invalid_input", _message_for_client(error))
    name, frame = type(error).__name__, traceback.extract_tb(error.__traceback__)[-1]
    # The error's own message is left out, because it may quote the request.
    log.error("A request failed with %s at %s, line %s.", name, frame.filename, frame.lineno)
    return APIError(500, "internal_error", f"The server failed on this request with {name}.")


def _message_for_client(error: InputError) -> str:
    if error.argument not in _ADVICE_FOR_CLIENTS:
        return str(error)
    without_last_sentence = str(error).rsplit(". ", 1)[0]
    return f"{without_last_sentence}. {_ADVICE_FOR_CLIENTS[error.argument]}"


def invalid_value(param: str, problem: str) -> APIError:
    return APIError(400, "invalid_value", f"Invalid {param}. {problem}", param)


def unsupported_parameter(param: str) -> APIError:
    return APIError(400, "unsupported_parameter", f"This server does not support {param}. Leave it out.", param)
