"""Tell POWER8 code from POWER9 code. Nothing in the headers does, so a sample of the instructions must."""

import struct
from typing import Optional

from tfaudit.gather.binary.elf import Elf

_WINDOWS = 64
_WINDOW = 1 << 14
_LEAST_SIGNS = 16
# Each compiler target moves vectors its own way. Between these shares the code is mixed.
_POWER9_SHARE, _POWER8_SHARE = 0.5, 0.1

_LXV_STXV = {1, 5}  # the low bits under primary opcode 61
_LXVX_STXVX = {268, 396}  # extended opcodes under primary opcode 31
_LXVD2X_STXVD2X_LVX_STVX = {844, 972, 103, 231}


def power_level(elf: Elf) -> Optional[tuple[str, ...]]:
    text = elf.sections.get(".text")
    if text is None:
        return None
    old = new = 0
    for start in range(0, text.size, max(text.size // _WINDOWS // 4 * 4, _WINDOW)):
        window = elf.reader.read(text.offset + start, min(_WINDOW, text.size - start) // 4 * 4)
        for (word,) in struct.iter_unpack("<I", window):
            primary, extended = word >> 26, word >> 1 & 0x3FF
            new += (primary == 61 and word & 7 in _LXV_STXV) or (primary == 31 and extended in _LXVX_STXVX)
            old += primary == 31 and extended in _LXVD2X_STXVD2X_LVX_STVX
    if old + new < _LEAST_SIGNS:
        return None
    share = new / (old + new)
    return ("power8", "power9") if share >= _POWER9_SHARE else ("power8",) if share <= _POWER8_SHARE else None
