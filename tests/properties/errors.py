"""How a row of the table rejects the operands that were drawn."""


class Unsuitable(Exception):
    """The row cannot apply to the operands that were drawn."""


def require(condition):
    if not condition:
        raise Unsuitable
