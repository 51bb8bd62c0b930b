"""The tool of tools_quickstart.yaml. The model is shown its name, arguments and description."""


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return int(a) * int(b)
