"""Which fields identify a person or a device. They are no features unless the user asks."""

import re
from functools import lru_cache

_WORD_GAPS = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z])(?=[A-Z])")
_PERSONAL = re.compile(
    r"(^| )("
    r"(client|user|device|remote)? ?ip( ?(v[46]|addr|address))?( hash)?"
    r"|(user|device|cookie|visitor|advertising|android|ipinyou|session|household|customer)"
    r" ?(u?u?ids?|hash)"
    r"|uids?|eids?|buyeruids?|ifa|ifv|idfa|idfv|gaid|aaid|oaid|imei|cookie|e ?mail"
    r"|mac( address)?|(did|dpid|mac)(sha1|md5)"
    r")$"
)
_PERSONAL_PATH = re.compile(r"user\.(ext|eids|customdata|consent)\b|(user|device)\.geo\.l(at|on)$")


@lru_cache(maxsize=4096)
def is_personal(name: str) -> bool:
    """Whether a column or a dotted path is named as an IP address or a user or device id."""
    if _PERSONAL_PATH.match(name):
        return True
    words = _WORD_GAPS.sub(" ", name).strip().lower()
    return bool(_PERSONAL.search(words)) and not words.startswith(("is ", "has "))
