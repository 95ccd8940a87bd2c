"""A check on each JSON record that resil stores, so that damage is found and not believed.

The check is the record's first key, and covers the bytes after it. So it suits any JSON encoder,
costs no second encoding, and leaves the file readable as plain JSON.
"""

import re
import zlib

_CHECK = re.compile(rb'\{"check": "([0-9a-f]{8})",')


class DamagedRecordError(ValueError):
    """The bytes are not those that were written. The reader adds the file and the way on."""


def with_check(record: bytes) -> bytes:
    """Add the check to the text of a JSON object that has at least one key."""
    fields = record.removeprefix(b"{")
    return b'{"check": "%08x",%s' % (zlib.crc32(fields), fields)


def verify(record: bytes, *, must_have_check: bool) -> None:
    """Raise DamagedRecordError unless it is whole. Only a format's older versions lack a check.

    Call this before you refuse a newer version, since the version may be what is damaged.
    """
    if found := _CHECK.match(record):
        if int(found[1], 16) != zlib.crc32(record[found.end() :]):
            raise DamagedRecordError("it does not match its check")
    elif must_have_check:
        raise DamagedRecordError("its check is missing")
