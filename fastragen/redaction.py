"""Keep secrets out of everything that is written or printed. docs/reference/config.md says what counts as one.

A config's secrets are known by their names. Text that may quote one, such as a traceback, has no names to go by, so
the values of every config that this process has read are remembered, and looked for in such text.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from os.path import commonprefix
from typing import Any

HIDDEN = "<secret-left-out>"  # a config that holds this is refused, so it is not a tag that a prompt might use

# These patterns are for names in lower case, with _ between their words.
_ALWAYS_SECRET = re.compile(
    r"(secret(?=s?$)|passw(or)?d|passphrase|credential|authorization|(api|access|auth|private|secret)_?(key|token))"
    r"s?(_|$)"
)
_SECRET_UNLESS_A_TAG = re.compile(r"^token$|(^|_)(auth|pass|pwd|cookie|sig)s?$")
_SECRET_UNLESS_PLAIN = re.compile(r"(^|_)(key|token)s?$|secrets?_")
_SECRET_IF_RANDOM = re.compile(r"(key|token|bearer)s?(_|$)")
_ABOUT_A_SECRET = re.compile(r"_(variable|var|env|file|path|dir|name|column|field|header|type|length|url)$")
_OF_A_COLUMN_OR_A_TOKENIZER = re.compile(
    r"(^|_)(answer|question|prompt|response|completion|solution|label|target|truth|gt|reference|input|output|text"
    r"|content|messages?|image|video|reward|score|metric|result|success|action|obs|observation|state|info|task|problem"
    r"|data|source|column|field|name|id|index|sort|group|cache"
    r"|eos|bos|eot|pad|unk|sep|cls|mask|stop|start|end|think|special|max|min|new|num)_(key|token)s?$"
)
_COMMAND = re.compile(r"(^|_)(command|cmd|args)$|^mcp$")
_KEYED_BY_LABELS = ("tasks", "reward", "factory")  # a task may well be labelled door_key

_RANDOM = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+/=-]{16,}")
_TAG = re.compile(r"\s*(<.*>|\[.*\])\s*|\W+")
# Such as final_answer, Yes or STOP, but not a key that somebody made up, such as my_secret.
_PLAIN_WORDS = re.compile(r"(?!.*(?i:secret|key|token|passw))(([A-Z]?[a-z]{1,11}|[A-Z]{1,5})([_.]|$))+")
_SCHEME = r"(?:(?i:bearer|basic|token) )?"
_VARIABLE = re.compile(_SCHEME + r"\$\{\w+\}")

# Secrets that their shape gives away: in a URL, after curl's -u, a bearer's token, and the keys of well-known services.
_SHAPES = [
    re.compile(shape)
    for shape in (
        r"://[^\s/@:]*:(?P<value>[^\s/]+)@",
        r"https?://(?P<value>[^\s/@:]+)@",
        r"\bcurl\b[^|;]{0,500}?\s(?:-u|--user)[ =]['\"]?[\w.@-]+:(?P<value>[^\s'\"]+)",
        r"(?:^|[:'\"] ?)Bearer (?P<value>[\w.~+/=-]+)(?=['\"\n]|$)",
        r"(?<![\w-])(?P<value>(?:sk-(?:[\w-]{0,200}[_-])?|(?:hf|ghp|gsk|github_pat)_|AIza)[a-zA-Z\d]{20}[\w-]*)",
    )
]
_NAME_IN_TEXT = re.compile(r"""(?<![\w-])(?P<name>[\w-]+)(?P<sign>(?:\\?["'])? ?[=:] *| +)""")
_VALUE_IN_TEXT = re.compile(
    rf"""(?:(?P<quote>\\?["']){_SCHEME}(?P<quoted>.+?)(?P=quote)|{_SCHEME}(?P<bare>[^\s"'\\&;|]+))"""
)
_SHORTEST = 4  # characters of a value that is looked for in text
_DISTINCTIVE = 12  # so many of a secret's first characters are not there by chance

Replace = Callable[[str], str]

_remembered: set[str] = set()


def redacted(values: Any) -> Any:
    """Return a config's values with HIDDEN in place of each secret. A `${NAME}` stays, as it only names one."""
    return _replaced(values, lambda secret: secret if _is_a_variable(secret) else HIDDEN)


def redacted_command(line: str) -> str:
    return str(redacted({"command": line})["command"])


def without_secret_settings(values: Any) -> Any:
    """Return a config's values with each secret left out together with its name, for comparing two configs."""
    return _without_hidden(_replaced(values, lambda _: HIDDEN))


def without_commands(values: Any) -> Any:
    """Return a config's values with HIDDEN in place of each command line, where any word may be a secret."""
    if isinstance(values, dict):
        return {
            name: HIDDEN if _COMMAND.search(name) and isinstance(value, str | list) else without_commands(value)
            for name, value in values.items()
        }
    return list(map(without_commands, values)) if isinstance(values, list) else values


def remember_secrets(values: Any) -> None:
    """Have `without_secrets` look for the secrets in a config's values, and for those in the environment."""

    def remember(secret: str) -> str:
        secret = re.sub(f"^{_SCHEME}", "", secret.strip())
        if len(secret) >= _SHORTEST and secret != HIDDEN and not _is_a_variable(secret):
            _remembered.update({secret, repr(secret)[1:-1]})
        return secret

    _replaced(_with_objects_opened(values), remember)
    for name, value in os.environ.items():
        if len(value) >= _DISTINCTIVE and not value.startswith("/") and is_secret(name, value):
            remember(value)


def forget_short_secrets() -> None:
    """Call this as another config is read. A short one may be an ordinary word in what is said about that config."""
    _remembered.difference_update([secret for secret in _remembered if len(secret) < _DISTINCTIVE])


def without_secrets(text: str) -> str:
    """Return the text with HIDDEN in place of each remembered secret."""
    for secret in sorted(_remembered, key=len, reverse=True):
        if secret[:_DISTINCTIVE] in text:
            text = HIDDEN.join(_without(secret, part) for part in text.split(HIDDEN))
    return text


def is_secret(name: str, value: Any) -> bool:
    """Whether a value is a secret under this name. Of a list or a dict, that means all the text in it."""
    words = _words(name)
    if isinstance(value, bool | float) or value is None or _ABOUT_A_SECRET.search(words):
        return False
    if isinstance(value, int):
        return words.endswith(("password", "api_key"))
    if _ALWAYS_SECRET.search(words):
        return True
    if _SECRET_UNLESS_A_TAG.search(words):
        return not (isinstance(value, str) and _TAG.fullmatch(value))
    if _SECRET_UNLESS_PLAIN.search(words) and not _OF_A_COLUMN_OR_A_TOKENIZER.search(words):
        return not _is_plain(value)
    return bool(_SECRET_IF_RANDOM.search(words) and _RANDOM.fullmatch(str(value)))


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, str) and bool(_TAG.fullmatch(value) or _PLAIN_WORDS.fullmatch(value))


def _without(secret: str, text: str) -> str:
    start, rest = secret[:_DISTINCTIVE], secret[_DISTINCTIVE:]
    if rest and "/" not in start:  # a message may have cut it short; but paths and URLs begin like others
        first, *later = text.split(start)
        return HIDDEN.join([first, *(part.removeprefix(commonprefix([rest, part])) for part in later)])  # noqa: RUF071
    if not rest and secret.isalpha():  # an ordinary word counts only where it is quoted or given as a value
        return re.sub(rf"""(?<=["'=:]){secret}(?!\w)|(?<=: ){secret}(?!\w)|(?<= ){secret}$""", HIDDEN, text)
    return re.sub(rf"(?<![a-zA-Z\d]){re.escape(secret)}(?![a-zA-Z\d])", HIDDEN, text)


def _words(name: str) -> str:
    return "_".join(re.findall("[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _is_a_variable(text: str) -> bool:
    return bool(_VARIABLE.fullmatch(text) or re.fullmatch(r"\$[A-Z_][A-Z_\d]*", text))


def _replaced(value: Any, replace: Replace, name: str = "", is_within_secret: bool = False) -> Any:
    """Return a value that stands under `name`, with what `replace` makes of each secret in it."""
    if isinstance(value, dict):
        return {
            # YAML reads {api_key:abc}, which lacks a space, as one key.
            _replaced(key, replace, "command"): _replaced_item(key, item, replace, name, is_within_secret)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [
            _replaced(item, replace, name, is_within_secret or _follows_its_name(before, item))
            for before, item in zip([None, *value], value, strict=False)
        ]
    if not isinstance(value, str) or not value:
        return value
    return replace(value) if is_within_secret else _replaced_in_text(value, replace, bool(_COMMAND.search(name)))


def _replaced_item(key: Any, item: Any, replace: Replace, parent: str, is_within_secret: bool) -> Any:
    is_label = parent in _KEYED_BY_LABELS and (not isinstance(item, str) or ":" in item)
    has_secret_name = not is_label and is_secret(str(key), item)
    if has_secret_name and isinstance(item, int):
        return replace(str(item))
    return _replaced(item, replace, str(key), is_within_secret or has_secret_name)


def _follows_its_name(before: Any, item: Any) -> bool:
    """Whether an item of a list is the value of a flag or a header before it, as in [--api-key, abc]."""
    is_name = isinstance(before, str) and re.fullmatch(r"\w*-[\w-]+|Authorization", before)
    return bool(is_name) and isinstance(item, str) and not item.startswith("-") and _is_secret_in_text(before, item)


def _replaced_in_text(text: str, replace: Replace, is_command: bool) -> str:
    spans = [found.span("value") for shape in _SHAPES for found in shape.finditer(text)]
    pieces = []
    position = 0
    for start, end in sorted([*spans, *_named_spans(text, is_command)]):
        if start >= position:
            pieces += [text[position:start], replace(text[start:end])]
            position = end
    return "".join(pieces) + text[position:]


def _named_spans(text: str, is_command: bool) -> Iterator[tuple[int, int]]:
    """Yield where the secrets are in `--api-key abc`, `KEY=abc`, `?key=abc` and `"password": "abc"`.

    Text that is not a command may be an instruction, in which `key=len` or "the secret: ..." mean nothing of the kind.
    """
    for named in _NAME_IN_TEXT.finditer(text):
        name, sign = named["name"], named["sign"].strip()
        is_flag = name.startswith("--")
        is_in_query = text[named.start() - 1 : named.start()] in ("?", "&") and sign == "="
        is_plain_enough = (sign != ":" or "-" in name or name == "Authorization") and _ALWAYS_SECRET.search(
            _words(name)
        )
        if not (is_flag or is_in_query or (sign and (is_command or is_plain_enough))) or not is_secret(name, ""):
            continue
        if found := _VALUE_IN_TEXT.match(text, named.end()):
            part = "bare" if found["quote"] is None else "quoted"
            value = found[part]
            is_number = re.fullmatch(r"\d{1,18}", value)
            if not value.startswith(("-", "$(")) and _is_secret_in_text(name, int(value) if is_number else value):
                yield found.span(part)


def _is_secret_in_text(name: str, value: Any) -> bool:
    """In a command or a URL, a bare `key` is a service's key, even if it is a plain word."""
    return is_secret(name, value) or (_words(name) == "key" and isinstance(value, str))


def _without_hidden(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: _without_hidden(item) for key, item in value.items() if item != HIDDEN}
        return {key: item for key, item in kept.items() if item or not is_secret(str(key), "") or item in (0, False)}
    if isinstance(value, list):
        pairs = zip(value, [*value[1:], None], strict=False)
        kept_items = [_without_hidden(item) for item, following in pairs if HIDDEN not in (item, following)]
        return [item for item in kept_items if item != ""]
    if isinstance(value, str) and HIDDEN in value:
        setting = rf"""(?:(?<![\w-])[\w-]+(?:["']? ?[=:] *| +){_SCHEME})?(["']?){_SCHEME}{HIDDEN}\1 ?"""
        return re.sub(setting, "", value).strip()
    return value


def _with_objects_opened(value: Any) -> Any:
    """Return values that were given in Python as dicts and lists, with the text that any object holds directly."""
    if isinstance(value, Mapping):
        return {key: _with_objects_opened(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return list(map(_with_objects_opened, value))
    if isinstance(value, partial):
        return _with_objects_opened([value.args, value.keywords])
    attributes = getattr(getattr(value, "__self__", value), "__dict__", None)
    if isinstance(attributes, dict):
        return {name: item for name, item in attributes.items() if isinstance(item, str)}
    return value
