"""The math judge. A table's row holds an expected result, answers that are right, and answers that are wrong."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from math_verify import verify

from fastragen.envs.math.judge import is_right
from fastragen.rollout.runtime.time_limits import EnvCalls
from tests.support import math_fuzz
from tests.support.tiers import exhaustive_case

SIZES = [
    (r"\frac{1}{2^{70}}", ["2^{-70}", "8.47033e-22"], [r"\frac{1}{3^{80}}", "0", "2^{-71}", "8e-22"]),
    ("0", ["0.0", "-0", r"\sin \pi", "1 - 1"], ["1e-30", "0.0000001", "e^{-500}", r"10^{-900}\sqrt{2}"]),
    ("1e-8", ["0.00000001", "10^-8", r"1 \times 10^{-8}"], ["2e-8", "1e-9", "0", "-1e-8"]),
    ("6.4e21", ["6.4E+21", r"6.4 \times 10^{21}", "6.4×10²¹", "6.4 x 10^21", "64e20"], ["6.4", "6.5e21", "6.4e20"]),
    ("10^{30}", ["1e30"], ["10^{30} + 1", "1.0000000000000000000000001e30"]),
    ("(x^{2000} + x^{1000} + 1)/2", [], ["(x^{2000} + x^{1001} + 1)/2"]),
    ("1 - e^{-400}", [r"1 - \exp(-400)"], ["1", "1 - e^{-401}"]),
    (r"\frac{x}{10^{20}}", ["1e-20 x"], [r"\frac{x}{10^{21}}", "0"]),
    (r"(10^{-20}, 1)", ["(1e-20, 1)"], ["(0, 1)"]),
]
ROUNDING = [
    (r"\frac{1}{3}", ["0.333333", "0.3333333333333333", r"0.\overline{3}", "0.333..."], ["0.33", "0.3333", "0.333334"]),
    (r"\frac{1}{6}", ["0.166667", r"0.1\overline{6}", "0.1666..."], ["0.166666", r"0.\overline{16}"]),
    (r"\pi", ["3.141593", r"\pi \approx 3.14"], ["3.14", "22/7", "355/113", r"3 \approx \pi", r"\pi \approx 4"]),
    ("2.7778e-6", ["1/360000"], ["2.7779e-6", "2.8e-6", "0.000003"]),
    ("0.1234567", [], ["0.1234568"]),
    ("0.30000000000000004", ["0.3", "3/10"], ["0.3000001"]),
    ("18", ["18.000000", "18."], ["18.0000001", "17.9999999"]),
]
UNITS = [
    ("7-3t", ["-3t+7", "7 - 3*t"], ["4", "7-3", "7-3s", "7-3T", "7 - 3 s"]),
    (
        "4",
        ["4 m", "4m", "4g", "4cm", "4 (cm)", "4th", r"4\text{ m}", "4 m/s^2", "4 °C", "4 (apples)"],
        ["4t", "4 x", "7-3t", "7 - 3 s"],
    ),
    (r"\frac{37}{4} m", ["9.25m", "37m/4", "37/4 m"], ["37/4", r"9.25 \text{ cm}"]),
    ("2mg", ["2 g m", "2 m*g"], ["2", "2m", "2g"]),
    ("1.77e-6", ["1.77*10^-6 m", "1.77e-6 μm", r"1.77e-6 \Omega"], [r"1.77e-6 \mu", "1.77e-6 t"]),
    ("4x", ["4x m"], ["4m", "4xm"]),
    ("14 (slices of bread)", ["14", "14 slices"], ["15", "14 loaves"]),
    ("1{,}25", ["1.25"], ["125"]),
    ("3ab", ["3ba"], ["3", "3a"]),
    (r"15\mbox{ cm}^2", ["15", "15 cm²", "15 square centimeters"], ["15 cm", "15 m^2", r"15 \text{ cm}^3", "225"]),
    (r"5.4 \text{ cents}", ["5.4", "5.4 cents"], ["5.4 dollars", r"\$5.4"]),
    ("5 apples", ["5", "5 red apples"], ["5 pears"]),
    ("1500000", ["1.5 million", "$1.5 million"], ["1.5", "1.5 billion", "1500000 million"]),
    (r"30^\circ", ["30", "30 degrees", r"30^{\circ}"], ["30 radians", "60°"]),
    ("1/2", [r"\sin 30^\circ", "cos(60°)"], [r"\sin 30"]),
    ("52_8", ["52", "52_{8}"], ["52_9", "42"]),
]
PERCENTAGES = [
    ("18", ["18%", r"18\%", "18 percent"], ["1800%", "0.18", "1800 percent"]),
    ("1", [], ["100%"]),
    ("0.18", ["18%", r"18 \text{ percent}"], ["18", "1.8%", "0.18%"]),
    ("12.5", ["12.5%", "1250%"], ["0.125"]),
    (r"25\%", ["25", "0.25", "1/4", "25 %"], ["0.25%", "2500%", "2500"]),
    (r"33\frac{1}{3}\%", ["1/3", "33.333333%"], ["33%"]),
]
GUESSES = [
    (
        "8",
        ["x = 8", "8 = x", "2 * 4 = 8", "8 in total", "8 or 8.0", "8 eggs are left over", "'8'", "$8 per day"],
        [
            *("3 and 8", "8 and 3", "3 or 8", "3, 8", "3; 8", "3 8", "3/8", "3-8", "8 (or 3)", "8 (3)", "$3$ $8$"),
            *("3 = 8", "x = 3 = 8", "x = 3, x = 8", r"8 \pm 1", r"\pm 8", "8 or more", "8 or", r"8 \text{ or } 3"),
            *(r"8\text{ (or 3)}", r"\phantom{3}8", "(8, 8)", "[3, 8]", r"3 \approx 8", "3 or maybe 8"),
        ],
    ),
    (
        "18",
        [],
        [
            *("not 18", "It isn't 18.", "It isn’t 18", r"\text{not } 18", "The answer is not 18", "more than 18"),  # noqa: RUF001
            *(r"x \ne 18", "x != 18", "x > 18", "So x >= 18", "<18", "18 squared", "negative 18", "18 lakh"),
        ],
    ),
]
WORDS = [
    ("7", ["7 DVDs", "7 iPhones", "7 t-shirts", "7 pts", "7 dozen", "7 miles from home"], ["7 xYz", "7 million"]),
    (r"60 \text{ miles per hour}", ["60 mph"], ["60 kph"]),
    ("(1, 2)", [r"$y = \boxed{2}$ and $x = \boxed{1}$"], [r"$y = \boxed{1}$ and $x = \boxed{2}$"]),
    (r"\textbf{(B)}\ 12", ["B", "12", "(B) 12"], ["C", "13", "(C) 12", "(B) 13"]),
    ("B", [r"\boxed{\textbf{(B)}\ 12}"], ["(C) 12", "(B) or (C)", "(B) (C)", "(C) B"]),
    ("12", [r"\text{(B) } 12"], ["(B) 13"]),
]
LISTS = [
    (r"1, 2, \ldots, n", ["1,2,...,n", r"1, 2, \dots, n", "1, 2, … n"], [r"1, 3, 5, \ldots, 2n-1", "1, 2, n", "1"]),
    (r"1 + 2 + \cdots + n", ["1+2+...+n"], ["1+2+...+m", "3 + n"]),
    ("1,-2", ["-2, 1", "1 and -2", "x = 1 or x = -2", r"\{-2, 1\}", "$1$ and $-2$"], ["1", "-2", "1, -2, 3", "-1"]),
    ("3, 5, 7", ["3 5 7", "7, 5, and 3", "[3, 5, 7]"], ["15", "357", "3, 5, 5", "3, 5, 7, 7, 9"]),
    ("(1, 2)", ["1, 2", "x = 1, y = 2", "y = 2, x = 1", "(x, y) = (1, 2)"], ["(2, 1)", "2, 1", r"\{1, 2\}", "[1, 2]"]),
    ("(3, 1)", ["(3.0, 2/2)"], ["(1, 3)", "(4, 1)", "y = 3, x = 1"]),
    ("x = 1, y = 2", ["y = 2, x = 1", "(1, 2)", "1, 2"], ["x = 2, y = 1", "2, 1"]),
    ("(1,2), (3,4)", ["(3,4) and (1,2)"], ["(1,4), (3,2)", "1, 2, 3, 4"]),
    (r"30^\circ, 150^\circ", ["30,150"], ["30150"]),
    ("(2,500)", ["(2, 500)"], ["2500"]),
    (r"10,\!080", ["10080", "10,080", "10{,}080", r"10\,080"], ["10, 80"]),
    (r"\{1\pm\sqrt{5},-2\}", ["-2, 1 + √5, 1 - √5", "1 +/- sqrt(5), -2"], [r"1+\sqrt{5}, -2"]),
    ("(3,4]", [r"3 < x \le 4", "4 >= x > 3", r"x \in (3, 4]"], ["(3,4)", "[3,4]", "3 < x < 4", "3, 4"]),
    (
        r"(-\infty, 2) \cup (3, \infty)",
        ["(3, inf) U (-inf, 2)", "x < 2 or x > 3", r"\mathbb{R} \setminus [2, 3]"],
        ["x < 2 and x > 3", r"(-\infty, 2] \cup (3, \infty)", r"\mathbb{R}", "x < 2 or y > 3"],
    ),
    ("x > 2", ["2 < x", r"(2, \infty)", "2x > 4", r"\{x \mid x > 2\}"], ["x >= 2", "x < 2", "y > 2", "2", "-x > -2"]),
    (r"\emptyset", [r"\{\}", "∅"], ["0", "(3, 1)"]),
    (
        r"\begin{pmatrix} 1/5 \\ -18/5 \end{pmatrix}",
        ["(0.2, -3.6)", r"\frac{1}{5}\begin{bmatrix} 1 \\ -18 \end{bmatrix}"],
        ["(-3.6, 0.2)", r"\begin{pmatrix} 1/5 \\ 18/5 \end{pmatrix}"],
    ),
    (r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}", ["[[1, 2], [3, 4]]"], ["[[1, 3], [2, 4]]", "1, 2, 3, 4"]),
]
EQUATIONS = [
    ("x=5", ["5", "5 = x", "2x = 10"], ["y = 5", "x = x", "0 = 0", "x^2 = 5x", "x = 6"]),
    ("5", ["AB = 5", "f(-2) = 5", "1 x 5 = 5"], ["2x = 5", "x^2 + y^2 = 5"]),
    ("2x", ["f(x) = 2x", "x + x = 2x"], ["3x = 2x", "y = 3x = 2x"]),
    ("y = 2x + 3", ["2x + 3", "2x - y + 3 = 0"], ["3", "y = 2x", "z = 2x + 3"]),
    ("5x - 7y + 4 = 0", ["7y = 5x + 4", "-10x + 14y = 8"], ["0", "5x - 7y = 4", "5x - 7y + 4 < 0"]),
    (r"x' + \frac{r}{V} x = 0", ["V x' = -r x"], [r"x + \frac{r}{V} x = 0"]),
    (r"\frac{d x}{d t}=k x-a", ["dx/dt = kx - a"], ["x/t = kx - a", "dy/dt = kx - a"]),
]
TYPED = [
    (r"14\pi", ["14pi", "14 pi", "14π", "pi*14", "14 * math.pi"], ["14", "15pi"]),
    (r"4\sqrt{2}", [r"4\sqrt(2)", "4sqrt(2)", "4 sqrt 2", "4√(2)", "sqrt(32)", "2^(5/2)"], ["4", "8", "4sqrt(3)"]),
    (r"\sqrt{1+\sqrt{2}}", ["sqrt(1+sqrt(2))"], ["sqrt(1)+sqrt(2)"]),
    ("6", ["2(3)", "(2)(3)", r"\binom42", "gcd(12, 18)", "|-6|", "log2(64)", r"\lfloor 6.5 \rfloor"], ["2(4)", "1(5)"]),
    ("-2", [r"\sqrt[3]{-8}", "negative 2", "−2", r"2i^2"], ["2"]),
    ("7/2", ["3½", r"3\frac12", r"{7 \over 2}"], ["31/2", "3/2"]),
    ("ab + ac", ["a(b + c)"], ["a(b - c)"]),
    (r"\sin 2x", ["2 sin x cos x", "2sin(x)cos(x)"], ["2 sinx", "sin(2)x"]),
    (r"\arcsin x", ["asin(x)", r"\sin^{-1} x"], ["1/sin(x)"]),
    (r"1+\sqrt{3} i", ["2e^{i pi/3}", "i sqrt3 + 1"], [r"1-\sqrt{3} i"]),
    (r"\sqrt{4 G r_{0}^{2}}", [r"2 r_0 \sqrt{G}", "2 r0 sqrt(G)"], [r"2 r_1 \sqrt{G}", r"2 r_0 \sqrt{g}"]),
    (r"\tan(x/2)", ["(1 - cos x)/sin x"], ["(1 + cos x)/sin x"]),
    (r"\frac{1}{2a}(\exp{a*t} - \exp{-a*t})", ["sinh(at)/a"], ["cosh(at)/a"]),
    ("|x - 5|", ["|5 - x|"], ["5 - x"]),
    (r"\lfloor x/1000 \rfloor", ["floor(x/1000)"], ["0", "floor(x/999)"]),
    ("|x|", ["abs(x)", r"\sqrt{x^2}"], ["x", "-x"]),
    ("x", ["2x/2"], ["X + 0", "y"]),
    ("I(0)", ["I (0)"], ["0", "I(1)"]),
    (r"\frac{1}{RC}", ["1/RC", "1/(C*R)"], ["C/R"]),
    (r"\infty", ["inf", "∞", r"+\infty"], [r"-\infty", "1/0"]),
]
TIMES = [
    ("9:00", ["9:00", "09:00", "9", "9:00 a.m.", "9 o'clock"], ["8:00", "9:30", "1/0"]),
    ("4:30 p.m.", ["4:30", "4:30 PM", r"4:30\text{ pm}"], ["4:30 am", "2:15", "2/15"]),
    ("7:15", ["07:15"], ["14:30"]),
    ("3:4", ["3/4", "6:8"], ["4:3"]),
    ("1:2:3", ["1 : 2 : 3"], ["1:3:2", "1/6"]),
]
TEXT = [
    (
        r"\text{Evelyn}",
        ["evelyn", "The answer is Evelyn.", r"\boxed{\textbf{Evelyn}}"],
        ["not Evelyn", "Evelyn or Ann"],
    ),
    (r"\text{(C)}", ["C", "(c)", "option C", r"\textbf{(C)}"], ["B", "B or C", "A, B, C", "not C"]),
    ("no solution", ["No solution."], ["solution", "no"]),
    ("no", ["No"], ["on"]),
    ("ACB", ["acb"], ["ABC"]),
    ("xy", ["yx", "x*y"], ["x"]),
    ("Monday and Friday", ["Friday, Monday"], ["Monday", "Monday and Sunday"]),
    (
        r"y = \begin{cases} x \text{ when even} \\ 3 \end{cases}",
        [r"y=\begin{cases}x\text{ when even}\\3\end{cases}"],
        ["3"],
    ),
    ("x = 3 or no solution", [], ["3"]),
    ("3 hours 20 minutes", ["3 Hours 20 minutes"], ["20", "3", "4 hours 15 minutes"]),
]
TABLES = SIZES + ROUNDING + UNITS + PERCENTAGES + GUESSES + WORDS + LISTS + EQUATIONS + TYPED + TIMES + TEXT


@pytest.mark.parametrize(("expected", "right", "wrong"), TABLES, ids=[row[0] for row in TABLES])
def test_only_right_answers_are_right(expected, right, wrong):
    refused = [answer for answer in right if not is_right(expected, answer)]
    accepted = [answer for answer in wrong if is_right(expected, answer)]
    assert (refused, accepted) == ([], [])


@pytest.mark.parametrize(
    ("question", "is_accepted"),
    [
        ("If $a = 3$ and $b = 4$, find $a^{2}+b^{2}$.", True),
        ("What is a^2 + b^2?", True),
        ("How many solutions has $a^2 + b^2 = 25$?", False),
        ("Find $1 + a^2 + b^2$.", False),
    ],
)
def test_a_formula_may_stand_before_the_result_if_it_is_asked_for(question, is_accepted):
    assert is_right("25", "a^2 + b^2 = 25", question) == is_accepted


def verdict(expected, given):
    """Judge on another thread, as the trainer may. An error or a hang comes back as a `Failure`."""
    calls = EnvCalls(timeout=30)
    calls.submit(0, lambda: is_right(expected, given), blocking=True)
    return calls.collect(wait=True)[0][1]


@pytest.mark.parametrize("count", [10, exhaustive_case(120)])
def test_no_answer_makes_the_judge_raise_or_hang(count):
    rng = random.Random(count)
    for _ in range(count):
        noise = math_fuzz.noise(rng)
        formula = math_fuzz.formula(rng)
        expected = rng.choice(["18", "0", "x", "x = 1", "x > 0", "(1, 2)", "1, 2", "0.333333", "25%", "9:00"])
        for pair in [(expected, noise), (expected, formula), (noise, formula), (formula, f"({formula}) + 0")]:
            assert isinstance(verdict(*pair), bool), pair


@pytest.mark.parametrize(
    "zero",
    [
        r"\sin(1024x) - 2\sin(512x)\cos(512x)",
        "((x+1)^2 - x^2 - 2x - 1)(" + "+".join(f"1/({letter}+1)" for letter in "abcfghjklmnpqrs") + ")",
    ],
    ids=["sines", "fractions"],
)
def test_a_right_answer_that_sympy_cannot_simplify_in_time_is_right(zero):
    assert verdict("18", f"18 + {zero}") is True


@pytest.mark.parametrize("function", ["parse", "verify"])
def test_a_failure_of_math_verify_is_no_verdict(function, monkeypatch):
    def fail(*args, **kwargs):
        raise MemoryError

    inner = {"parse": "math_verify.parser.latex2sympy", "verify": "math_verify.grader.sympy_expr_eq"}
    monkeypatch.setattr(inner[function], fail)
    assert "Error" in verdict(f"q_{function} + 1", f"1 + q_{function}").cause


def test_threads_take_turns_as_sympys_precision_is_global(monkeypatch):
    events = []

    def slow_verify(*args, **kwargs):
        events.append("start")
        time.sleep(0.05)
        events.append("end")
        return verify(*args, **kwargs)

    monkeypatch.setattr("fastragen.envs.math.values.verify", slow_verify)
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, ["x + 1"] * 4, ["1 + 2x - x"] * 4))
    assert events == ["start", "end"] * 4


def test_typed_arithmetic_has_its_exact_value():
    rng = random.Random(0)
    for _ in range(6):
        text, value = math_fuzz.arithmetic(rng)
        assert is_right(str(value), text), text
        assert not is_right(f"{value} + 1e-40", text), text
