"""The shapes of a string's `format`. Any other name is an annotation, as JSON Schema has it."""

_HEX = "[0-9a-fA-F]"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = rf"(?:\d{{4}}-(?:{_DAY})|(?:\d\d{_FOURTH}|{_FOURTH}00|0000)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_FRACTION = r"(?:\.\d+)?"
_LEAP_SECOND = rf"23:59:60{_FRACTION}(?:[zZ]|[+-]00:00)"
_TIME = rf"(?:{_CLOCK}:[0-5]\d{_FRACTION}(?:[zZ]|[+-]{_CLOCK})|{_LEAP_SECOND})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_YEARS = r"(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_LABEL = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_EMAIL = rf"[\w+-]+(?:\.[\w+-]+)*@{_LABEL}(?:\.{_LABEL})+"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_IPV4_BLOCK = rf"{_IPV4}/(?:3[0-2]|[12]?\d)"


def _ipv6() -> str:
    def groups(most: int) -> str:
        return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""

    shortened = (f"{groups(before)}::{groups(7 - before)}" for before in range(8))
    with_ipv4 = f"(?:(?:{_HEX}{{1,4}}:){{6}}|{groups(4)}::(?:{_HEX}{{1,4}}:)?){_IPV4}"
    return f"(?:(?:{_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}|{'|'.join(shortened)}|{with_ipv4})"


def _host(letters: str) -> str:
    label = f"[a-zA-Z0-9{letters}]+(?:-+[a-zA-Z0-9{letters}]+)*"
    return rf"{label}(?:\.{label})*"


def _mailbox(letters: str) -> str:
    word = rf"[\w!#$%&'*+/=?^`{{|}}~{letters}-]+"
    return rf'(?:{word}(?:\.{word})*|"[ !#-\[\]-~]+")@(?:{_host(letters)}|\[{_IPV4}\])'


def _address(letters: str, *, relative: bool) -> str:
    """Follow RFC 3986, but for the inside of a host in brackets."""

    def one(others: str) -> str:
        return rf"(?:[\w.~!$&'()*+,;={letters}{others}-]|%{_HEX}{{2}})"

    authority = rf"//(?:{one(':')}*@)?(?:{one('')}*|\[[0-9a-fA-F:.]+\])(?::\d*)?"
    segments, tail = f"(?:/{one(':@')}*)*", f"{one(':@/?')}*"
    rooted = f"{authority}{segments}|/(?:{one(':@')}+{segments})?"
    start = f"{_SCHEME}(?:{rooted}|{one(':@')}+{segments})?"
    if relative:
        start += f"|(?:{rooted}|{one('@')}+{segments})?"
    return rf"(?:{start})(?:\?{tail})?(?:#{tail})?"


_IPV6_BLOCK = rf"{_ipv6()}/(?:12[0-8]|1[01]\d|[1-9]?\d)"
_BEYOND_ASCII = r"\xa0-\ud7ff"
_VARIABLE = r"\w+(?:\.\w+)*(?:\*|:[1-9]\d{0,3})?"
_EXPRESSION = rf"\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}}"

# The validator checks these too.
STANDARD = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P(?:{_YEARS}(?:{_HOURS})?|{_HOURS}|\d+W)",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]\d*)(?:#|{_POINTER})",
    "uri": _address("", relative=False),
    "uri-reference": _address("", relative=True),
    "iri": _address(_BEYOND_ASCII, relative=False),
    "iri-reference": _address(_BEYOND_ASCII, relative=True),
    "email": _mailbox(""),
    "hostname": _host(""),
    "idn-email": _mailbox(_BEYOND_ASCII),
    "idn-hostname": _host(_BEYOND_ASCII),
    "uri-template": rf"(?:[!#$&(-;=?-\[\]_a-z~{_BEYOND_ASCII}]|%{_HEX}{{2}}|{_EXPRESSION})*",
}
# Pydantic and zod write these. They hold for a string that has no pattern of its own.
BY_CONVENTION = {
    "base64": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "base64url": r"(?:[\w-]{4})*(?:[\w-]{2}(?:==)?|[\w-]{3}=?)?",
    "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
    "ipv4interface": _IPV4_BLOCK,
    "ipv4network": _IPV4_BLOCK,
    "ipv6interface": _IPV6_BLOCK,
    "ipv6network": _IPV6_BLOCK,
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    "ipvanyinterface": f"{_IPV4_BLOCK}|{_IPV6_BLOCK}",
    "ipvanynetwork": f"{_IPV4_BLOCK}|{_IPV6_BLOCK}",
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
    "multi-host-uri": rf"{_SCHEME}//\S+",
    "name-email": rf"{_EMAIL}|[\w' -]+ <{_EMAIL}>",
}
