"""The dynamic symbols of a 64-bit shared library, without loading it.

pyelftools takes seconds over torch's libraries; reading the two sections whole takes milliseconds.
"""

import struct
from collections.abc import Set
from pathlib import Path

_MAGIC = b"\x7fELF\x02\x01"  # 64-bit, little-endian
_HEADER = struct.Struct("<40xQ12xH2x")  # e_shoff, e_shnum
_SECTION = struct.Struct("<4xI16xQQI20x")  # sh_type, sh_offset, sh_size, sh_link
_SYMBOL = struct.Struct("<IBxH16x")  # st_name, st_info, st_shndx
_DYNAMIC_SYMBOLS = 11
_UNDEFINED = 0
_GLOBAL = 1


def imported_symbols(path: Path) -> set[bytes]:
    """Those without which it does not load; weak ones are left out."""
    symbols, names = _dynamic_tables(path)
    return {
        names[start : names.index(0, start)]
        for start, info, section in _SYMBOL.iter_unpack(symbols)
        if section == _UNDEFINED and info >> 4 == _GLOBAL
    }


def exported_names(path: Path, among: Set[bytes]) -> set[bytes]:
    """Which of these it defines, or takes from a library that is loaded with it."""
    if not among:
        return set()
    names = _dynamic_tables(path)[1]
    return set(among).intersection(names.split(b"\0"))


def _dynamic_tables(path: Path) -> tuple[bytes, bytes]:
    with path.open("rb") as file:

        def read(offset: int, size: int) -> bytes:
            file.seek(offset)
            return file.read(size)

        header = read(0, _HEADER.size)
        if not header.startswith(_MAGIC):
            raise ValueError(f"{path} is not a 64-bit ELF file")
        table_offset, count = _HEADER.unpack(header)
        sections = list(_SECTION.iter_unpack(read(table_offset, count * _SECTION.size)))
        for kind, offset, size, names_section in sections:
            if kind == _DYNAMIC_SYMBOLS:
                return read(offset, size), read(*sections[names_section][1:3])
    raise ValueError(f"{path} has no dynamic symbols")
