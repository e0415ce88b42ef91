"""Bring the many ways to type the same mathematics to one."""

import re
import unicodedata

GREEK = (
    "alpha|beta|[gG]amma|[dD]elta|epsilon|zeta|eta|[tT]heta|iota|kappa|[lL]ambda|mu|nu|[xX]i|Pi|rho|[sS]igma|tau|"
    "upsilon|[pP]hi|chi|[pP]si|[oO]mega"
)

_CHARACTERS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "-")
    | dict.fromkeys("×·⋅\N{ASTERISK OPERATOR}", "*")
    | dict.fromkeys("÷\N{DIVISION SLASH}", "/")
    | dict.fromkeys("\N{RIGHT SINGLE QUOTATION MARK}\N{PRIME}", "'")
    | dict.fromkeys('€£¥₹`"“”\N{ZERO WIDTH SPACE}', "")
    | {"º": "°", "⋯": "...", "。": ".", "√": r"\sqrt ", "∛": r"\sqrt[3]", "∞": r"\infty ", "ħ": r"\hbar "}
    | {"\N{DOUBLE-STRUCK CAPITAL R}": r"\mathbb{R}", "∅": r"\{\}", "⟨": "(", "⟩": ")"}
    | {"⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil "}
    | {"\N{UNION}": r"\cup ", "∩": r"\cap ", "\N{SET MINUS}": r"\setminus "}
)

_COMMANDS = {
    **dict.fromkeys(("left", "right", "displaystyle", "textstyle", "limits", "rm", "bf", "large", "Large"), ""),
    **dict.fromkeys(("big", "Big", "bigg", "Bigg", "bigl", "bigr", "Bigl", "Bigr", "biggl", "biggr"), ""),
    **dict.fromkeys(("quad", "qquad", ",", ";", ":", "!", " ", "(", ")", "[", "]"), " "),
    **dict.fromkeys(("dfrac", "tfrac", "cfrac"), r"\frac"),
    **dict.fromkeys(("dbinom", "tbinom"), r"\binom"),
    **dict.fromkeys(("textrm", "textbf", "textit", "textnormal", "mbox", "mathrm", "operatorname"), r"\text"),
    **dict.fromkeys(("boxed", "fbox", "framebox", "mathbf", "mathit", "boldsymbol", "bm", "underline"), r"\style"),
    **dict.fromkeys(("dots", "ldots", "cdots", "dotsc", "dotsb"), "..."),
    **dict.fromkeys(("le", "leq", "leqslant"), "≤"),
    **dict.fromkeys(("ge", "geq", "geqslant"), "≥"),
    **dict.fromkeys(("ne", "neq"), "≠"),
    **dict.fromkeys(("times", "cdot", "ast"), "*"),
    **dict.fromkeys(("vert", "lvert", "rvert", "mid"), "|"),
    **dict.fromkeys(("emptyset", "varnothing"), r"\{\}"),
    **dict.fromkeys(("approx", "simeq"), "≈"),
    "lt": "<",
    "gt": ">",
    "in": "∈",
    "pm": "±",
    "mp": "∓",
    "div": "/",
    "%": "%",
    "degree": "°",
    "bmod": r"\mod",
    "lbrace": r"\{",
    "rbrace": r"\}",
    "langle": "(",
    "rangle": ")",
    "backslash": r"\setminus",
    "varepsilon": r"\epsilon",
    "varphi": r"\phi",
    "vartheta": r"\theta",
    "bar": r"\overline",
    "AA": r"\text{ angstrom}",
    "equiv": "=",
}

_NAME = rf"(?:\\[a-zA-Z]+|{GREEK}|[a-zA-Z])(?:_\{{\w+\}}|_\w)?"
_D = r"(?:d|\\partial)\s*"
_ORDER = r"(?:\^[{(]?(\d)[})]?)?\s*"

# Applied in order, before and after the commands are replaced.
_BEFORE_COMMANDS = (
    (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),  # LaTeX's decimal comma
    (r"\\(?:left|right)\.|\\(?:text)?color\{\w+\}", ""),
    (r"(?<!\S)\*\*(?=\S)(.+?)(?<=\S)\*\*(?![\w(])", r"\1"),  # Markdown's bold
)
_AFTER_COMMANDS = (
    (r"\s+", " "),
    (r"^([*'])([^*']+)\1$", r"\2"),
    (r"(?<!\.)\.[ $]*$", ""),
    (r"^\$?\\\$ ?([\d.,]+)\$?$", r"\1 dollars"),
    (r"\\?\$", ""),
    (r"~=", "≈"),
    (r"^~(?= ?\d)|~", " "),
    (r"\*\*", "^"),
    (r"(?<=\d)(?: ?[xX] ?(?=10 ?\^)| x (?=\d))", "*"),
    (r"<=", "≤"),
    (r">=", "≥"),
    (r"(?<= )!=|(?<=[a-z])!=(?! )", "≠"),
    (r"==", "="),
    (r"\+/-", "±"),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
    (r"\b(?:np|numpy|math|sympy)\.(?=[a-z])", ""),
    (r"\\text ?\{ ?\}|(?<!\\)\{ ?\}", ""),
    (r"\\text ?\{([dei])\}", r" \1"),
    (r"\^ ?(?:\{ ?(?:\\circ|°) ?\}|\\circ|°)", "°"),
    (r"\^\{\\prime ?\\prime\}", "''"),
    (r"\^\{\\prime\}|\^\\prime", "'"),
    (r"(?:\\text ?\{ ?)?\b(?:per ?cent|pct)\b\}?|\\text ?\{ ?%\}", "%"),
    (r"(?i)(?<![a-z\\])([ap])\. ?m\b\.?", r"\1m"),
    (r" o'clock", ""),
    (r"(?i)\b(?:negative|minus) (?=[\d\\])", "-"),
    (r"(?<![\d.^_])(\d{1,3})((?:[ ']\d{3})+)(?![\d/])", lambda number: number[1] + re.sub("[ ']", "", number[2])),
    (r"^(-?0),(\d{3})$", r"\1.\2"),
    (r"(\d\.\d*?)(\d+?)\2+\.\.\.", r"\1\\overline{\2}"),
    (r"(?<![\d.^_/])(\d+) (\d+)/(\d+)(?![\d.^])", r"\1\\frac{\2}{\3}"),
    (r"^\d+(?: \d+)+$", lambda numbers: numbers[0].replace(" ", ", ")),
    (r"\\(frac|binom) ?(\d)", r"\\\1{\2}"),
    (r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}"),
    (r"\{([^{}]+)\\over\b([^{}]+)\}", r"\\frac{\1}{\2}"),
    (r"^\\\{ ?[a-z] ?(?:∈ ?\\mathbb\{R\} ?)?[|:](.+)\\\}$", r"\1"),  # a set given by a condition
    (r"\\mathbb\{R\}|(?i:^all real numbers$)", r"(-\\infty,\\infty)"),
    # A derivative is one quantity. As a fraction, dx/dt would equal x/t.
    (rf"\\frac\{{ ?{_D}{_ORDER}({_NAME})? ?\}}\{{ ?{_D}({_NAME}){_ORDER}\}}", r"\\derivative{\1;\2;\3;\4}"),
    (rf"\({_D}{_ORDER}({_NAME})\) ?/ ?\({_D}({_NAME}){_ORDER}\)", r"\\derivative{\1;\2;\3;\4}"),
    (rf"(?<![a-zA-Z\\]){_D}{_ORDER}({_NAME}) ?/ ?{_D}({_NAME}){_ORDER}", r"\\derivative{\1;\2;\3;\4}"),
)


def respell(text: str) -> str:
    """Replace Unicode signs, LaTeX's synonyms and what people type by one spelling each, and drop decoration."""
    text = _respell_characters(text).strip()
    if "\\begin" not in text:
        text = re.sub(r"\\\\(?=[a-zA-Z])", r"\\", text)  # escaped once too often
    for pattern, replacement in _BEFORE_COMMANDS:
        text = re.sub(pattern, replacement, text)
    text = re.sub(r"\\([a-zA-Z]+|.)", lambda command: _COMMANDS.get(command[1], command[0]), text)
    for typed, spelling in _AFTER_COMMANDS:
        text = re.sub(typed, spelling, text).strip()
    return text


def _respell_characters(text: str) -> str:
    if text.isascii():
        return text.translate(_CHARACTERS)
    # These come first, as Unicode's normal form would turn 10² into 102 and 3½ into 31/2.
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r"\\frac{\g<0>}", text)
    text = unicodedata.normalize("NFKC", text.translate(_CHARACTERS))
    text = re.sub("(?<=\\\\frac{)(\\d+)\N{FRACTION SLASH}", r"\1}{", text).replace("\N{FRACTION SLASH}", "/")
    return re.sub("[\u0391-\u03a1\u03a3-\u03a9\u03b1-\u03c9]", _greek_command, text.translate(_CHARACTERS))


def _greek_command(letter: re.Match[str]) -> str:
    name = unicodedata.name(letter[0]).split()[-1].lower().replace("lamda", "lambda")
    return f"\\{name.capitalize() if letter[0].isupper() else name} "
