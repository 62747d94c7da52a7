"""Decodes the text in a request: as UTF-8, as UTF-16 or by its BOM, the way `json` does, or in its declared charset."""

import codecs
import encodings.aliases
import json
import re

from python_multipart.multipart import parse_options_header

from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.protocol.values import slices

# Python knows many more codecs, of which some are no charsets and some take quadratic time.
_CHARSETS = re.compile(
    r"utf_(8|16|32)(_[lb]e)?|ascii|latin_1|iso8859_\d\d?|iso2022_(jp|kr)|cp\d{3,4}|mac_roman|shift_jis|euc_(jp|kr)"
    r"|gbk|gb2312|gb18030|big5|koi8_[ru]|tis_620"
)


def charset_of(content_type: bytes) -> str | None:
    """Returns Python's name for the charset that a content type declares, if it is a supported one."""
    if b";" not in content_type:
        return None
    declared = parse_options_header(content_type.lower())[1].get(b"charset", b"")
    name = encodings.normalize_encoding(declared[:40].decode("latin-1"))
    name = encodings.aliases.aliases.get(name, name)
    return name.replace("_", "-") if _CHARSETS.fullmatch(name) else None


def encoding_of(data: bytes, charset: str | None) -> str:
    """Returns the encoding to use. A BOM outranks the charset, and so does UTF-16 that is labelled UTF-8 by habit."""
    found = json.detect_encoding(data)
    if charset in (None, "utf-8") or found in ("utf-8-sig", "utf-16", "utf-32") or found.startswith(f"{charset}-"):
        return found
    return str(charset)


def decode(data: bytes, what: str, charset: str | None) -> list[str]:
    """Returns the text in pieces, so that a large body never holds the GIL for long. `what` names it in the error."""
    encoding = encoding_of(data, charset)
    try:
        return list(codecs.iterdecode(slices(data), encoding))
    except (LookupError, ValueError):
        raise undecodable(what, encoding) from None


def undecodable(what: str, encoding: str) -> BadRequestError:
    name = encoding.upper().removesuffix("-SIG")
    return BadRequestError(
        f"{what} cannot be decoded as {name}. Send UTF-8, or name a supported charset in the content type, such as "
        "windows-1252."
    )
