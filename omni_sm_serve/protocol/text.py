"""Decodes the text in a request: as UTF-8, as UTF-16 or by its BOM, the way `json` does, or in its declared charset."""

import codecs
import json
import re

from python_multipart.multipart import parse_options_header

from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.protocol.values import slices

# Python knows many more codecs, of which some are no charsets and some take quadratic time.
_CHARSETS = re.compile(
    rb"utf-?(16|32)(-?[lb]e)?|(us-)?ascii|latin-?1|iso-?8859-\d\d?|(windows-|cp)\d{3,4}|shift[_-]jis|euc-(jp|kr)"
    rb"|gbk|gb2312|gb18030|big5|koi8-[ru]",
    re.IGNORECASE,
)


def charset_of(content_type: bytes) -> str | None:
    """Returns the charset that a content type declares, if it is a known one other than UTF-8."""
    if b";" not in content_type:
        return None
    known = _CHARSETS.fullmatch(parse_options_header(content_type.lower())[1].get(b"charset", b""))
    return known[0].decode() if known else None


def encoding_of(data: bytes, charset: str | None) -> str:
    found = json.detect_encoding(data)
    return charset if charset and found == "utf-8" else found


def decode(data: bytes, what: str, charset: str | None) -> list[str]:
    """Returns the text in pieces, so that a large body never holds the GIL for long. `what` names it in the error."""
    encoding = encoding_of(data, charset)
    try:
        return list(codecs.iterdecode(slices(data), encoding))
    except (LookupError, ValueError):
        raise undecodable(what, encoding) from None


def undecodable(what: str, encoding: str) -> BadRequestError:
    name = encoding.upper().removesuffix("-SIG")
    return BadRequestError(f"{what} cannot be decoded as {name}. Send UTF-8, or name its charset in the content type.")
