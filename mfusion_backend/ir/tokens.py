"""Splits IR text into tokens, and steps through them."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn, Self

from mfusion_backend.errors import InvalidIR

MAX_CHARACTERS = 64 * 2**20
MAX_NESTING = 32  # of brackets and fused bodies together
MAX_DIGITS = 40


_TOKEN = re.compile(
    r"""(?P<skip>[^\S\r\n]+|(?:\#|//)[^\r\n]*)
      | (?P<newline>\r\n?|\n)
      | (?P<float>\d+\.\d*(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)
      | (?P<integer>\d+)
      | (?P<name>[A-Za-z_]\w*(?:\.\w+)*)
      | (?P<value>%\w+)
      | (?P<string>"(?:[^"\\\r\n]++|\\.)*+")
      | (?P<mark>\.\.\.|\*\*|[-+*()\[\]{},:=@$?])
      | (?P<unknown>.)""",
    re.VERBOSE,
)


class ParseError(InvalidIR):
    """Text that is not a graph. Lines and columns count from 1."""

    def __init__(self, line: int, column: int, problem: str) -> None:
        super().__init__(f"line {line}, column {column}: {problem}")
        self.line = line
        self.column = column
        self.problem = problem

    @classmethod
    def at(cls, text: str, position: int, problem: str) -> Self:
        line_start = text.rfind("\n", 0, position) + 1
        return cls(text.count("\n", 0, position) + 1, position - line_start + 1, problem)


class Token(NamedTuple):
    kind: str
    text: str
    line: int
    column: int

    def __str__(self) -> str:
        ends = {"newline": "the end of the line", "end": "the end of the text"}
        return ends.get(self.kind, repr(self.text[:40]))


def _scan(text: str) -> Iterator[Token]:
    line, line_start, previous = 1, 0, "newline"
    for match in _TOKEN.finditer(text):
        kind = match.lastgroup or "unknown"
        token = Token(kind, match.group(), line, match.start() - line_start + 1)
        if kind == "unknown":
            problem = "a string is not closed" if token.text == '"' else f"unexpected {token}"
            raise ParseError(token.line, token.column, problem)
        if kind == "newline":
            line, line_start = line + 1, match.end()
        if kind != "skip" and not (kind == previous == "newline"):
            previous = kind
            yield token
    while True:
        yield Token("end", "", line, len(text) - line_start + 1)


class Tokens:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise ParseError(1, 1, f"the text is longer than {MAX_CHARACTERS} characters")
        self._rest = _scan(text.removeprefix("\ufeff"))
        self._depth = 0
        self.next, self.after_next = next(self._rest), next(self._rest)

    def fail(self, problem: str, token: Token | None = None) -> NoReturn:
        token = token or self.next
        raise ParseError(token.line, token.column, problem)

    def advance(self) -> Token:
        token, self.next, self.after_next = self.next, self.after_next, next(self._rest)
        return token

    def accept(self, text: str) -> bool:
        found = self.next.text == text
        if found:
            self.advance()
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.fail(f"expected {text!r}, found {self.next}")

    def take(self, kind: str, description: str) -> Token:
        if self.next.kind != kind:
            self.fail(f"expected {description}, found {self.next}")
        return self.advance()

    def end_line(self) -> None:
        if self.next.kind != "end":
            self.take("newline", "the end of the line")

    def integer(self) -> int:
        sign = -1 if self.accept("-") else 1
        token = self.take("integer", "an integer")
        if len(token.text) > MAX_DIGITS:
            self.fail(f"an integer has more than {MAX_DIGITS} digits", token)
        return sign * int(token.text)

    def string(self) -> str:
        token = self.take("string", "a quoted string")
        try:
            return str(json.loads(token.text))
        except json.JSONDecodeError as error:
            self.fail(f"bad string: {error.msg}", token)

    def separated[Item](self, read: Callable[[], Item]) -> list[Item]:
        """One or more items with commas between them."""
        items = [read()]
        while self.accept(","):
            items.append(read())
        return items

    def enclosed[Item](self, brackets: str, read: Callable[[], Item]) -> list[Item]:
        """Any number of items in `brackets`, such as "[]". A last comma is allowed."""
        opening, closing = brackets[0], brackets[1]
        items = []
        with self.nested():
            self.expect(opening)
            while self.next.text != closing:
                items.append(read())
                if not self.accept(","):
                    break
            self.expect(closing)
        return items

    def parenthesized[Item](self, read: Callable[[], Item]) -> Item:
        with self.nested():
            self.expect("(")
            item = read()
            self.expect(")")
        return item

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self._depth == MAX_NESTING:
            self.fail(f"nested more than {MAX_NESTING} deep")
        self._depth += 1
        yield
        self._depth -= 1
