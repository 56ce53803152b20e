"""Detecting a truncated video file from the sizes that its container declares."""

import os
from pathlib import Path
from typing import BinaryIO

_EBML_MAGIC = b"\x1a\x45\xdf\xa3"
_MXF_KEY_PREFIX = b"\x06\x0e\x2b\x34"
_MP4_FIRST_BOXES = (b"ftyp", b"mdat", b"moov", b"wide")
# The first 4 bytes of the GUIDs of the header, data, simple index and index objects.
_ASF_OBJECTS = (b"\x30\x26\xb2\x75", b"\x36\x26\xb2\x75", b"\x90\x08\x00\x33", b"\xd3\x29\xe2\xd6")
_TRANSPORT_PACKETS = ((188, 0), (192, 4))  # the packet size and the sync byte's offset, in MPEG-TS and M2TS
_TRANSPORT_SYNC_BYTES = b"\x47" * 4


def is_truncated(path: Path) -> bool:
    """
    Whether the last top-level element or packet of an ASF (WMV), AVI, FLV, Matroska, WebM, MP4, QuickTime, MPEG-PS,
    MPEG-TS, MXF or Ogg file extends past its end. False for other containers.
    """
    with path.open("rb") as stream:
        header, file_size = stream.read(1024), os.fstat(stream.fileno()).st_size
        readers = (
            (header.startswith(b"RIFF"), _read_riff_size, 8),
            (header.startswith(_EBML_MAGIC), _read_ebml_size, 16),
            (header[4:8] in _MP4_FIRST_BOXES, _read_mp4_size, 16),
            (header.startswith(_ASF_OBJECTS[0]), _read_asf_size, 4),
            (header.startswith(b"\0\0\1\xba"), _read_program_stream_size, 4),
            (header.startswith(b"FLV"), _read_flv_size, 4),
            (header.startswith(b"OggS"), _read_ogg_size, 4),
            (header.startswith(_MXF_KEY_PREFIX), _read_mxf_size, 17),
        )
        for is_match, read_size, min_byte_count in readers:
            if is_match:
                offset = 0
                while offset + min_byte_count <= file_size:
                    stream.seek(offset)
                    if not (size := read_size(stream)):
                        return False
                    offset += size
                return offset > file_size
    return any(
        header[sync_offset::packet_size].startswith(_TRANSPORT_SYNC_BYTES) and file_size % packet_size
        for packet_size, sync_offset in _TRANSPORT_PACKETS
    )


# Each returns the size of the element at the stream's position, with its header, or 0 if none is declared.


def _read_riff_size(stream: BinaryIO) -> int:
    chunk_id, size = stream.read(4), int.from_bytes(stream.read(4), "little")
    return 8 + size if chunk_id == b"RIFF" and size != 0xFFFFFFFF else 0  # a writer to a pipe cannot set the size


def _read_mp4_size(stream: BinaryIO) -> int:
    size, box_type = int.from_bytes(stream.read(4)), stream.read(4)
    if not box_type.isalnum():  # data that a camera appended
        return 0
    return int.from_bytes(stream.read(8)) if size == 1 else size


def _read_ebml_size(stream: BinaryIO) -> int:
    """Top-level ids have 4 bytes. The size is a variable-length integer, with all value bits set if unknown."""
    header = stream.read(12)
    length = 9 - header[4].bit_length()
    mask = (1 << 7 * length) - 1
    size = int.from_bytes(header[4 : 4 + length]) & mask
    return 0 if size == mask or length > 8 else 4 + length + size


def _read_asf_size(stream: BinaryIO) -> int:
    header = stream.read(24)
    return max(24, int.from_bytes(header[16:], "little")) if header.startswith(_ASF_OBJECTS) else 0


def _read_program_stream_size(stream: BinaryIO) -> int:
    header = stream.read(14).ljust(14, b"\0")
    if not header.startswith(b"\0\0\1") or header[3] < 0xB9:
        return 0
    if header[3] == 0xB9:  # the end code
        return 4
    if header[3] == 0xBA:  # a pack header, which in MPEG-2 ends with a count of stuffing bytes
        return 14 + (header[13] & 7) if header[4] >> 6 == 1 else 12
    return 6 + int.from_bytes(header[4:6])


def _read_flv_size(stream: BinaryIO) -> int:
    """The file header and each audio, video or script tag are followed by a 4-byte size."""
    header = stream.read(9)
    if header.startswith(b"FLV"):
        return int.from_bytes(header[5:]) + 4
    return 11 + int.from_bytes(header[1:4]) + 4 if header[0] in (8, 9, 18) else 0


def _read_ogg_size(stream: BinaryIO) -> int:
    header = stream.read(27)
    return 27 + header[-1] + sum(stream.read(header[-1])) if header.startswith(b"OggS") else 0


def _read_mxf_size(stream: BinaryIO) -> int:
    """A 16-byte key is followed by a BER-encoded length."""
    key, (length,) = stream.read(16), stream.read(1)
    if not key.startswith(_MXF_KEY_PREFIX):
        return 0
    return 17 + length if length < 128 else 17 + length - 128 + int.from_bytes(stream.read(length - 128))
