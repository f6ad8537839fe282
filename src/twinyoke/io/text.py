"""Plain text: a user's file, or the text that comes with Python."""

from pathlib import Path

MAX_TEXT_BYTES = 256 << 20


def read_text(path: Path, limit: int | None = None) -> str:
    limit = limit or MAX_TEXT_BYTES
    with path.open(encoding="utf-8-sig") as file:
        try:
            text = "" if path.stat().st_size > limit else file.read(limit + 1)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if max(len(text), path.stat().st_size) > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MB")
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def bundled_text() -> str:
    """Python's help topics. Many quote one another, so repeats are dropped to keep held-out text unseen."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs)))
