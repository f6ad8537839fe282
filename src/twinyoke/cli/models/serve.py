"""`twinyoke serve`"""

import re
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from ..display import note, print_json
from ..exits import flush
from ..inputs import AsJson, DeviceName, DTypeName, ModelName, option

Lossless = Annotated[
    bool, typer.Option("--lossless", help="Run the model exactly, whether it is converted or not.")
]
CacheMemory = Annotated[str, option("SIZE", "The most memory for keys and values, such as 500MB or 4GiB.")]


def bytes_in(size: str) -> int:
    try:
        return TypeAdapter(ByteSize).validate_python(size)
    except ValidationError:
        raise typer.BadParameter(
            f"--cache-memory must be a size such as 500MB or 4GiB, not {size!r}"
        ) from None


def serve(
    name: ModelName,
    host: Annotated[
        str, option("H", "The address to listen on. Any but loopback needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, option("N", "With 0, any that is free.", min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, option("KEY", "Clients must send it.", envvar="TWINYOKE_API_KEY")] = None,
    allow_origin: Annotated[
        list[str] | None, option("URL", "Web pages of this origin may call. Repeat it for more.")
    ] = None,
    served_name: Annotated[
        str | None, option("NAME", "What clients call the model.", "MODEL, or its folder's name")
    ] = None,
    lossless: Lossless = False,
    cache_memory: CacheMemory = "2GiB",
    device: DeviceName = None,
    dtype: DTypeName = None,
    as_json: AsJson = False,
) -> None:
    """Serve a model with OpenAI's API. A prefix that was read once is not read again."""
    memory, origins = bytes_in(cache_memory), [origin.rstrip("/") for origin in allow_origin or ()]
    if bad := [x for x in origins if not re.fullmatch(r"[\w+.-]+://[^/*\s]+", x)]:
        raise typer.BadParameter(f"--allow-origin must be like https://example.org:3000, not {bad[0]!r}")

    from twinyoke.models.loading import open_stored
    from twinyoke.serve import app

    def announce(ready: app.Ready) -> None:
        note(f"Serving {ready.model} at {ready.url}, for up to {ready.max_tokens} tokens ({ready.numbers})")
        if as_json:
            print_json(ready)
            flush()

    served_name = served_name or (Path(name).resolve().name if Path(name).is_dir() else name)
    app.serve(
        open_stored(name, device, dtype),
        served_name,
        lossless,
        memory,
        app.Access(host, port, api_key, origins),
        announce,
    )
