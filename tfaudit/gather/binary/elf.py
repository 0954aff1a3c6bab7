"""ELF of any class, byte order and architecture, read as the loader reads it: through the segments.

pyelftools parses the records. Its ELFFile is not used, as it imports the DWARF reader, which
takes longer than an audit, and follows hash chains without a bound.
"""

import functools
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, Optional

from elftools.elf.structs import ELFStructs

from tfaudit.gather.binary.reader import Binary, Reader, Span

MAGIC = b"\x7fELF"
MAX_ENTRIES = 10_000  # of a hash chain or the dynamic table

_ARCHITECTURES = {
    ("EM_X86_64", True): "x86_64",
    ("EM_386", True): "x86",
    ("EM_AARCH64", True): "aarch64",
    ("EM_PPC64", True): "ppc64le",
    ("EM_S390", False): "s390x",
    ("EM_RISCV", True): "riscv64",
}
_WRITABLE = 2
_NO_DEFAULT_LIBRARIES = 0x800


class Symbol(NamedTuple):
    number: int
    address: int
    size: int


class Linkage(NamedTuple):
    """What the loader needs to know of a file."""

    abi: tuple[str, int]
    soname: Optional[str]
    needed: tuple[str, ...]
    rpath: Optional[str]
    runpath: Optional[str]
    no_default_libraries: bool


@functools.cache
def _structs(little_endian: bool, bits: int) -> Any:
    structs = ELFStructs(little_endian=little_endian, elfclass=bits)
    structs.create_basic_structs()
    structs.create_advanced_structs()
    return structs


class Elf(Binary):
    system = "linux"

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        identity = reader.read(0, 6, "the ELF header")
        if identity[4] not in (1, 2) or identity[5] not in (1, 2):
            raise reader.damaged("damaged: the ELF header has no valid class or byte order")
        self.bits = 32 * identity[4]
        little_endian = identity[5] == 1
        self._order = "<" if little_endian else ">"
        self._structs = _structs(little_endian, self.bits)
        self._header = header = self._record(self._structs.Elf_Ehdr, 0, "the ELF header")
        machine = str(header.e_machine)
        self.arch = _ARCHITECTURES.get((machine, little_endian), machine.removeprefix("EM_").lower())
        self.segments = list(self._table(self._structs.Elf_Phdr, header.e_phoff, header.e_phnum, "a segment"))
        for segment in self.segments:
            if segment.p_filesz:
                reader.require(Span(segment.p_offset, segment.p_filesz), "a segment")
        self._loads = [
            (segment.p_vaddr, segment.p_filesz, segment.p_offset)
            for segment in self.segments
            if segment.p_type == "PT_LOAD"
        ]
        entries = list(self._dynamic_entries())
        self.tags: dict[str, int] = dict(entries)
        if not {"DT_STRTAB", "DT_STRSZ", "DT_SYMTAB"} <= self.tags.keys():
            raise reader.damaged("not a shared object, or its dynamic table is damaged")
        self._names = Span(self.offset(self.tags["DT_STRTAB"]), self.tags["DT_STRSZ"])
        reader.require(self._names, "the dynamic string table")
        self.needed = tuple(self._name(value) for tag, value in entries if tag == "DT_NEEDED")

    def linkage(self) -> Linkage:
        soname, rpath, runpath = (
            self._name(self.tags[tag]) if tag in self.tags else None
            for tag in ("DT_SONAME", "DT_RPATH", "DT_RUNPATH")
        )
        no_default = bool(self.tags.get("DT_FLAGS_1", 0) & _NO_DEFAULT_LIBRARIES)
        return Linkage((self.arch, self.bits), soname, self.needed, rpath, runpath, no_default)

    def maps(self, address: int) -> bool:
        return any(start <= address < start + size for start, size, _ in self._loads)

    def offset(self, address: int) -> int:
        for start, size, offset in self._loads:
            if start <= address < start + size:
                return int(offset + address - start)
        raise self.reader.damaged("damaged: an address lies outside every segment")

    def read_at(self, address: int, size: int) -> bytes:
        return self.reader.read_up_to(self.offset(address), size)

    @functools.cached_property
    def sections(self) -> dict[str, Span]:
        """Empty if the section headers were removed. They come last, so they show that the file is whole."""
        header = self._header
        if not header.e_shoff or not header.e_shnum:
            return {}
        table = list(self._table(self._structs.Elf_Shdr, header.e_shoff, header.e_shnum, "the section table"))
        if header.e_shstrndx >= len(table) or table[header.e_shstrndx].sh_type != "SHT_STRTAB":
            raise self.reader.damaged("damaged: the section table has no names")
        names = table[header.e_shstrndx].sh_offset
        spans = {}
        for section in table:
            if section.sh_type not in ("SHT_NULL", "SHT_NOBITS"):
                span = Span(section.sh_offset, section.sh_size)
                self.reader.require(span, "a section")
                spans[self.reader.name_at(names + section.sh_name)] = span
        return spans

    def constants(self) -> list[Span]:
        return [span for name, span in self.sections.items() if name in (".rodata", ".lrodata")] or [
            Span(segment.p_offset, segment.p_filesz)
            for segment in self.segments
            if segment.p_type == "PT_LOAD" and not segment.p_flags & _WRITABLE
        ]

    def exports(self, name: str) -> bool:
        return self.symbol(name) is not None

    def mentions(self, name: str) -> bool:
        """Whether a dynamic symbol has this name. Imports are in no hash table, so this reads all names."""
        return bool(self.reader.search([self._names], [name + "\0"]))

    def symbol(self, name: str) -> Optional[Symbol]:
        if "DT_GNU_HASH" in self.tags:
            candidates = self._gnu_chain(name.encode())
        elif "DT_HASH" in self.tags:
            candidates = self._sysv_chain(name.encode())
        else:
            raise self.reader.damaged("damaged: it has no symbol hash table")
        table, shape = self.offset(self.tags["DT_SYMTAB"]), self._structs.Elf_Sym
        for number in candidates:
            entry = self._record(shape, table + number * shape.sizeof(), "a symbol")
            if entry.st_shndx != "SHN_UNDEF" and self._name(entry.st_name) == name:
                return Symbol(number, entry.st_value, entry.st_size)
        return None

    def _gnu_chain(self, name: bytes) -> Iterator[int]:
        wanted = functools.reduce(lambda value, byte: (value * 33 + byte) & 0xFFFFFFFF, name, 5381)
        table = self.offset(self.tags["DT_GNU_HASH"])
        bucket_count, first, bloom_words = (self._word(table, index) for index in range(3))
        buckets = table + 16 + bloom_words * self.bits // 8
        start = self._bucket(buckets, bucket_count, wanted)
        if start < max(first, 1):
            return
        for number in range(start, start + MAX_ENTRIES):
            value = self._word(buckets, bucket_count + number - first)
            if value | 1 == wanted | 1:
                yield number
            if value & 1:
                return
        raise self.reader.damaged("damaged: a symbol hash chain does not end")

    def _sysv_chain(self, name: bytes) -> Iterator[int]:
        wanted = 0
        for byte in name:
            wanted = (wanted << 4) + byte
            wanted = (wanted ^ (wanted & 0xF0000000) >> 24) & 0x0FFFFFFF
        table = self.offset(self.tags["DT_HASH"])
        shape = "Q" if self.arch == "s390x" else "I"
        buckets = table + 2 * struct.calcsize(shape)
        bucket_count = self._word(table, 0, shape)
        number = self._bucket(buckets, bucket_count, wanted, shape)
        seen: set[int] = set()
        while number:
            if number in seen or len(seen) > MAX_ENTRIES:
                raise self.reader.damaged("damaged: a symbol hash chain does not end")
            seen.add(number)
            yield number
            number = self._word(buckets, bucket_count + number, shape)

    def _bucket(self, buckets: int, count: int, wanted: int, shape: str = "I") -> int:
        if not count:
            raise self.reader.damaged("damaged: its symbol hash table is empty")
        return self._word(buckets, wanted % count, shape)

    def _word(self, table: int, index: int, shape: str = "I") -> int:
        size = struct.calcsize(shape)
        data = self.reader.read(table + index * size, size, "the symbol hash table")
        return int(struct.unpack(self._order + shape, data)[0])

    def _name(self, index: int) -> str:
        if index >= self._names.size:
            raise self.reader.damaged("damaged: a name lies outside the dynamic string table")
        return self.reader.name_at(self._names.offset + index)

    def _dynamic_entries(self) -> Iterator[tuple[str, int]]:
        shape = self._structs.Elf_Dyn
        dynamic = next((segment for segment in self.segments if segment.p_type == "PT_DYNAMIC"), None)
        if dynamic is None:
            return
        count = min(dynamic.p_filesz // shape.sizeof(), MAX_ENTRIES)
        for entry in self._table(shape, dynamic.p_offset, count, "the dynamic table"):
            if entry.d_tag == "DT_NULL":
                return
            yield entry.d_tag, entry.d_val
        raise self.reader.damaged("damaged: the dynamic table does not end")

    def _record(self, shape: Any, offset: int, what: str) -> Any:
        return next(self._table(shape, offset, 1, what))

    def _table(self, shape: Any, offset: int, count: int, what: str) -> Iterator[Any]:
        size = shape.sizeof()
        data = self.reader.read(offset, count * size, what)
        return (shape.parse(data[start : start + size]) for start in range(0, len(data), size))
