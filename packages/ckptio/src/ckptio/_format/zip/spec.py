"""The parts of the zip format (PKWARE's APPNOTE) that a torch checkpoint uses."""

from struct import Struct

LOCAL_MAGIC = b"PK\x03\x04"
DESCRIPTOR_MAGIC = b"PK\x07\x08"
ENTRY_MAGIC = b"PK\x01\x02"
END64_MAGIC = b"PK\x06\x06"
LOCATOR_MAGIC = b"PK\x06\x07"
END_MAGIC = b"PK\x05\x06"

# Before a record's bytes: magic, flags, date, name length, extra length. Its CRC and sizes are
# left zero, and follow the bytes in a descriptor: magic, CRC, stored size, size.
LOCAL = Struct("<4s2xH4xH12xHH")
DESCRIPTOR = Struct("<4sIII")
DESCRIPTOR64 = Struct("<4sIQQ")
# A record's entry in the index: magic, flags, method, date, CRC, stored size, size, the lengths of
# name, extra and comment, and the local header's offset.
ENTRY = Struct("<4s4xHH2xHIIIHHH8xI")
# An extra field of either header: tag, length.
EXTRA = Struct("<HH")
# magic, length of the rest, version made by, version needed, entries (twice), index size, offset.
END64 = Struct("<4sQHH8xQQQQ")
# magic, END64's offset, number of disks.
LOCATOR = Struct("<4s4xQI")
# magic, entries (twice), index size, index offset, comment length.
END = Struct("<4s4xHHIIH")

STORED = 0
DEFLATED = 8
FLAG_ENCRYPTED = 0x1
FLAG_DESCRIPTOR = 0x8
FLAG_UTF8 = 0x800
ZIP64_TAG = 1
# A field that holds its largest value says: look in the zip64 extra field, or in END64.
MAX16 = 0xFFFF
MAX32 = 0xFFFFFFFF

# torch's names for records, under one top folder of any name.
PICKLE_RECORD = "data.pkl"
TORCHSCRIPT_RECORD = "constants.pkl"
STORAGE_FOLDER = "data/"
BYTE_ORDER_RECORD = "byteorder"
