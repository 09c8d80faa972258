"""What callers may send to the service."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from starlette.requests import Request

from .._util import jsonio
from .._util.text import first_problem
from ..results import Json
from .listen import Refused, read_body

MAX_BODY = 1024 * 1024
MAX_MESSAGE = 32_000

TurnId = Annotated[str, Field(pattern=r"^[\w-]{16,64}$")]


class Body(BaseModel):
    """A JSON object. Values are never converted, and unknown keys are left out."""

    model_config = ConfigDict(strict=True)

    @classmethod
    async def of(cls, request: Request, limit: int = MAX_BODY) -> Self:
        """Read and check a request's body, or refuse the request."""
        try:
            return cls.model_validate(jsonio.decode(await read_body(request, limit)))
        except ValidationError as error:
            where, problem = first_problem(error)
            if where:
                status = 413 if error.errors()[0]["type"] == "string_too_long" else 400
                raise Refused(status, f'Correct "{where}": {problem}.') from None
        except ValueError:
            pass
        raise Refused(400, "The request must be a JSON object.")


class PastMessage(Body):
    """A message of a caller's history. Unknown keys go: Ollama would read `Role` as `role`."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    tool_calls: list[Json] | None = None
    thinking: str | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    status: str | None = None


class AgentChoice(Body):
    """Names one of the served agents, by default the first."""

    agent: str | None = None


class Question(AgentChoice):
    """A message for an agent."""

    message: str = Field(max_length=MAX_MESSAGE)
    history: list[PastMessage] | None = None
    ask: bool | None = None
    turn: TurnId | None = None

    @field_validator("history", mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return jsonio.decode(given) if isinstance(given, str) else given

    def messages(self) -> list[Json]:
        """Return the history, without system messages: a caller may not write those."""
        return [m.model_dump(exclude_unset=True) for m in self.history or () if m.role != "system"]


class RecordingChoice(Body):
    """Names a shipped recording."""

    recording: str
    turn: TurnId | None = None


class Verdict(Body):
    """A person's answer to an `approval` event."""

    id: str
    approve: bool


class TurnChoice(Body):
    """Names a turn."""

    turn: TurnId


class EditedRequest(Body):
    """The text of a request, and the recorded step that it was made from."""

    name: str
    step: int
    request: str
