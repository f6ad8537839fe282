"""The bodies of requests. A field that is not listed, or a value that we cannot honour, is refused."""

from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, ValidationError, model_validator

from .errors import Refusal

MOST_CHOICES, MOST_INPUTS = 32, 2048
_MOST_FIELDS, _MOST_BIASES = 64, 1024
Item = TypeVar("Item")
_List: TypeAlias = Annotated[list[Item], Field(fail_fast=True)]
"""An error for each of a million bad items would take seconds, and gigabytes."""
_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(max_length=256)]
_Text = Annotated[str, Field(min_length=1)]
_Tokens = _List[Annotated[int, Field(strict=True)]]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """Clients send null for what they leave unset."""
        if isinstance(fields, dict):
            biases = fields.get("logit_bias")
            if len(fields) > _MOST_FIELDS or (isinstance(biases, dict) and len(biases) > _MOST_BIASES):
                raise ValueError(f"there are more than {_MOST_FIELDS} fields, or {_MOST_BIASES} biases")
        return (
            {name: x for name, x in fields.items() if x is not None} if isinstance(fields, dict) else fields
        )


class Request(_Strict):
    model: str
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: Any = None
    """These are labels, which change no result."""


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generating(Request):
    max_tokens: _Count | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: _Stop | Annotated[_List[_Stop], Field(max_length=16)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class Completion(Generating):
    prompt: str | _Tokens | Annotated[_List[str] | _List[_Tokens], Field(max_length=MOST_CHOICES)]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Arguments(_Strict):
    name: str
    arguments: Annotated[Json[dict[str, Any]], BeforeValidator(lambda text: text or "{}")]


class _ToolCall(_Strict):
    id: str
    type: Literal["function"] = "function"
    function: _Arguments
    index: int | None = Field(None, exclude=True)
    """A client that collects a stream's calls may leave it in."""


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[_TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: _List[_ToolCall] | None = None
    tool_call_id: str | None = None
    annotations: _List[Any] = Field([], max_length=0, exclude=True)

    def for_template(self) -> dict[str, Any]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        fields = {name: value for name, value in self.model_dump().items() if value}
        return fields | {"role": "system" if self.role == "developer" else self.role, "content": text}


class _Function(_Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] = Field(False, exclude=True)


class _Tool(_Strict):
    type: Literal["function"]
    function: _Function


class _Format(_Strict):
    type: Literal["text"]


class _TemplateOptions(_Strict):
    enable_thinking: bool | None = None


class Chat(Generating):
    messages: _List[Message] = Field(min_length=1)
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: _List[_Tool] = Field([], max_length=128)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format | None = None
    store: Literal[False] = False
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()


class Embedding(Request):
    input: _Text | Annotated[_List[_Text], Field(min_length=1, max_length=MOST_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    input_type: Literal["document", "query"] = "document"
    truncate: bool = False


class Rerank(Request):
    query: _Text
    documents: _List[str] = Field(min_length=1, max_length=MOST_INPUTS)
    top_n: _Count | None = None
    return_documents: bool = False
    truncate: bool = False


Body = TypeVar("Body", bound=Request)


def parsed(kind: type[Body], content: bytes, served_name: str) -> Body:
    try:
        body = kind.model_validate_json(content)
    except ValidationError as error:
        fault = max(
            error.errors(include_input=False)[:8], key=lambda x: (len(x["loc"]), x["type"] == "literal_error")
        )
        # Within a union, pydantic's path also names the alternative that it tried.
        path = ".".join(
            str(step)[:64]
            for step in fault["loc"]
            if "[" not in str(step) and step not in ("str", "constrained-str")
        )
        cause = "this server cannot honour it" if fault["type"] == "extra_forbidden" else fault["msg"]
        raise Refusal(f"{path or 'the body'}: {cause}", param=path or None) from None
    if body.model != served_name:
        raise Refusal(f"this server has only the model {served_name!r}", 404, "model", "model_not_found")
    return body
