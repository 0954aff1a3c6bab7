"""Keep text from an install harmless, and fill the rules' wording with it."""

import re

PLACEHOLDER = re.compile(r"\{(\w+)\}")


def printable(text: str) -> str:
    """Spell out control characters, line breaks and undecodable bytes."""
    return text if text.isprintable() else "".join(map(_spell, text))


def fill(template: str, **values: object) -> str:
    return PLACEHOLDER.sub(lambda match: printable(str(values[match[1]])), template.strip("\n"))


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def _spell(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character if character.isprintable() else ascii(character)[1:-1]
