"""Refuses text on which MLIR's parser, which recurses freely, would overflow its stack or stall."""

import re
from dataclasses import dataclass

from mfusion_backend.ir.tokens import ParseError

MAX_CHARACTERS = 2**30
MAX_CODE_CHARACTERS = 32 * 2**20  # besides the hexadecimal data of weights
MAX_NESTING = 256  # of brackets, with aliases written out
MAX_OPERATORS = 256  # in one affine expression
MAX_ALIAS_CHARACTERS = 2**20  # that other aliases add to one

_DATA = re.compile(r'"0x[0-9A-Fa-f]{64,}+"')
_TOKEN = re.compile(
    r"""(?P<skip>"(?:[^"\\\n]++|\\.)*+"? | //[^\r\n]*+ | ->)(?<!"builtin\.module")
      | (?P<open>[(\[{<])
      | (?P<close>[)\]}>])
      | (?P<separator>[,:=])
      | (?P<operator>[-+*] | (?<![A-Za-z_])(?:mod|floordiv|ceildiv)\b)
      | (?P<alias>[\#!][\w$.-]++)
      | (?P<op>\b(?:module|func\.func)\b | "builtin\.module"(?=\s*\())""",
    re.VERBOSE,
)
_OPENING = {")": "(", "]": "[", "}": "{", ">": "<"}


@dataclass
class _Alias:
    start: int
    depth: int = 0
    characters: int = 0  # when it is written out


def check_limits(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ParseError(1, 1, f"the text is longer than {MAX_CHARACTERS} characters")
    data = sum(match.end() - match.start() for match in _DATA.finditer(text))
    if len(text) - data > MAX_CODE_CHARACTERS:
        problem = f"the text has more than {MAX_CODE_CHARACTERS} characters besides its weights"
        raise ParseError(1, 1, problem)
    scan = _Scan()
    for token in _TOKEN.finditer(text):
        if excess := scan.take(token):
            raise ParseError.at(text, token.start(), excess)


class _Scan:
    def __init__(self) -> None:
        self.brackets: list[str] = []
        self.operators = 0
        self.aliases: dict[str, _Alias] = {}
        self.defining: _Alias | None = None
        self.written_out = 0
        self.previous: re.Match[str] | None = None

    def take(self, token: re.Match[str]) -> str | None:
        kind, previous, problem = token.lastgroup, self.previous, None
        if kind == "skip":
            return None
        self.previous = token
        if kind == "open":
            self.brackets.append(token[0])
            problem = self.reach(len(self.brackets))
        elif kind == "close":
            self.close(token[0])
        elif kind == "separator":
            self.operators = 0
            if token[0] == "=" and not self.brackets and previous and previous.lastgroup == "alias":
                self.end_definition(previous.start())
                self.defining = self.aliases[previous[0]] = _Alias(token.end())
        elif kind == "operator":
            self.operators += 1
            if self.operators > MAX_OPERATORS:
                problem = f"an expression has more than {MAX_OPERATORS} operators"
        elif kind == "alias" and token[0] in self.aliases:
            problem = self.use(self.aliases[token[0]])
        elif kind == "op" and not self.brackets:
            self.end_definition(token.start())
        return problem

    def close(self, bracket: str) -> None:
        """`<` and `>` also compare, so either may stand alone."""
        while bracket != ">" and self.brackets[-1:] == ["<"]:
            self.brackets.pop()
        if self.brackets[-1:] == [_OPENING[bracket]]:
            self.brackets.pop()

    def reach(self, depth: int) -> str | None:
        if self.defining:
            self.defining.depth = max(self.defining.depth, depth)
        return f"nested more than {MAX_NESTING} deep" if depth > MAX_NESTING else None

    def use(self, alias: _Alias) -> str | None:
        self.written_out += alias.characters
        if self.defining:
            self.defining.characters += alias.characters
        is_long = self.defining and self.defining.characters > MAX_ALIAS_CHARACTERS
        if is_long or self.written_out > MAX_CHARACTERS:
            return "the aliases stand for too long a text"
        return self.reach(len(self.brackets) + alias.depth)

    def end_definition(self, end: int) -> None:
        if self.defining:
            self.defining.characters += end - self.defining.start
        self.defining = None
