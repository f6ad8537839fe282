"""Source lines and names, from a module's debug information."""

import functools
import re
from typing import NamedTuple

_NODE = re.compile(r"^(!\d+) = (?:distinct )?(.*)$", re.MULTILINE)
_ALIASES = re.compile(r"tag: DW_TAG_(typedef|const_type|volatile_type|restrict_type)")


class Member(NamedTuple):
    path: str
    """The suffix that names it in the source, such as `.rows` or `[3]`."""
    type: str
    vector: tuple[int, int] | None = None
    """If it lies in a std::vector: how many bytes into it, and the size of an element."""


class Debug:
    def __init__(self, text: str) -> None:
        self._nodes = dict(_NODE.findall(text))
        self.line = functools.cache(self._line)

    def field(self, node: str, name: str) -> str:
        found = re.search(rf'[( ]{name}: (?:"([^"]*)"|([^,)]+))', self._nodes.get(node, ""))
        return (found[1] or found[2] or "") if found else ""

    def items(self, node: str) -> list[str]:
        text = self._nodes.get(node, "")
        return text[2:-1].split(", ") if text.startswith("!{") else []

    def _line(self, location: str) -> int:
        """The source line, or zero if unknown. Inlined code takes the line of its outermost call."""
        while outer := self.field(location, "inlinedAt"):
            location = outer
        return int(self.field(location, "line") or 0)

    def loop_line(self, loop: str) -> int:
        return next(filter(None, map(self.line, self.items(loop))), 0)

    def _plain(self, node: str) -> str:
        while _ALIASES.search(self._nodes.get(node, "")):
            node = self.field(node, "baseType")
        return node

    def pointee(self, node: str) -> str:
        node = self._plain(node)
        return self.field(node, "baseType") if re.search("pointer|reference", self.field(node, "tag")) else ""

    def size(self, node: str) -> int:
        return int(self.field(self._plain(node), "size") or 0) // 8

    def member(self, node: str, offset: int) -> Member | None:
        """The member that lies `offset` bytes into a struct or an array."""
        node = self._plain(node)
        parameters = self.items(self.field(node, "templateParams"))
        if parameters and self.field(node, "name").startswith("vector<"):
            element = self.field(parameters[0], "type")
            return Member("", element, (offset, self.size(element)))
        if self.field(node, "tag") == "DW_TAG_array_type":
            element = self.field(node, "baseType")
            return Member(f"[{offset // size}]", element) if (size := self.size(element)) else None
        for member in self.items(self.field(node, "elements")):
            start, kind = int(self.field(member, "offset") or 0) // 8, self.field(member, "baseType")
            size = int(self.field(member, "size") or 0) // 8 or self.size(kind)
            is_field = re.search("member|inheritance", self.field(member, "tag"))
            if is_field and "Static" not in self.field(member, "flags") and start <= offset < start + size:
                inner = self.member(kind, offset - start) or Member("", kind)
                name = self.field(member, "name")
                return inner._replace(path=f".{name}{inner.path}") if name else inner
        return None
