"""Where the math task finds the answer in a reply. A row holds a result, right replies and wrong ones."""

import sys

import pytest

from fastragen.envs.math.final_answer import final_answer
from fastragen.envs.math.judge import is_right
from fastragen.rollout.runtime.time_limits import EnvCalls
from tests.support.helpers import write_rows
from tests.support.math_answers import LOOPS, as_validation, first_reward

WORKING = "".join(f"Adding {n} brings the running total to {n * (n + 1) // 2}.\n" for n in range(1, 31))

REPLIES = {
    "long working": (
        "465",
        [WORKING + "\nSo the sum is $\\boxed{465}$.", WORKING, WORKING + "#### 465"],
        [WORKING + "\nSo the sum is $\\boxed{466}$.", WORKING + "#### 466"],
    ),
    "boxes": (
        "41",
        [
            "The two crates hold 19 + 22 = 41.\n\\boxed{41}",
            *(r"\fbox{41}", r"so $\boxed 41$, in 2 steps", r"\boxed {41} of 50", r"\boxed{\boxed{41}} of 50"),
            *(
                r"**\boxed{41}**",
                r"\boxed{\textbf{41}}",
                r"\\boxed{41} of 50",
                r"\boxed{x = 41}",
                r"\boxed{41\text{ m}}",
            ),
            *(
                r"\boxed{40}. No, I miscounted: \boxed{41}",
                r"\boxed{41}. The answer is 2 crates.",
                r"\boxed{41}\boxed{41}",
            ),
            *(r"\boxed{\text{She has 41 eggs}}", r"\boxed{ and so \boxed{41}", r"\boxed{41}. Again, \boxed{4"),
            *(r"\boxed{41}, in \boxed{} as asked", r"\boxed{41}, as \boxed{answer}", r"} \boxed{41} {"),
            *(r"So \boxed{\phantom{2}} holds 41.", r"\boxed{\color{red}{41}}", r"\boxed{\large\underline{41}}"),
        ],
        [
            "The two crates hold 19 + 22 = 41.\n\\boxed{40}",
            *(r"\boxed{41}. No, I miscounted: \boxed{40}", r"\boxed{41", r"\boxed{}", r"\boxed{2 \boxed{41}}"),
            *(r"\boxed{40} #### 41", r"\boxed{\text{all except } 41}"),
        ],
    ),
    "many guesses": (
        "8",
        [],
        [
            *(r"\boxed{3} \boxed{8}", r"\boxed{3} or \boxed{8}", "- \\boxed{3}\n- \\boxed{8}", r"\boxed{3, 8}"),
            *(r"\boxed{3 \text{ or maybe } 8}", r"\boxed{3 eggs 8}", "<answer>3</answer><answer>8</answer>"),
            *("The answer is 8 or 3.", "The answer is 3, 5, 8", "#### 8, 3", "It could be 3 or 8.", "So x = 3, x = 8"),
            *("24: 3", "The answer is 24: 3.", "The answer is 8 plus 3.", "It is 3 times 8."),
            " ".join(map(str, range(9))),
            ", ".join(map(str, range(2000, 7, -1))),
        ],
    ),
    "a box for each item": (
        "3, 8",
        [
            *(r"$x = \boxed{8}$ or $x = \boxed{3}$", "\\[\\boxed{3}\\]\n\\[\\boxed{8}\\]", "The roots are 3 and 8."),
            *(r"The least is \boxed{3}, and the greatest is \boxed{8}.", r"One is \boxed{3}. Both are \boxed{3, 8}"),
        ],
        [r"\boxed{8}", r"\boxed{1}, \boxed{3}, \boxed{8}", r"\boxed{3}, \boxed{1}, \boxed{8}"],
    ),
    "reasoning and tags": (
        "56",
        [
            *("<think>Seven eights.</think><answer>56</answer>", r"<think>\boxed{54}?</think> It is 56."),
            *("54?</think>\n56", "It is 56, after `</think>`."),
            *("<answer>\n56\n</answer> in 2 steps", "<answer>It is 56.</answer> 2", "<answer>56"),
            *("In <answer> </answer> tags: <answer>56</answer>", "<answer>54</answer> No, sorry. <answer>56</answer>"),
        ],
        [
            *("<think>Seven eights.</think><answer>54</answer>", r"<think>\boxed{56}</think>", r"<think>\boxed{56}"),
            *(r"<think>\boxed{56}</think>I give up.", "<answer>54</answer> 56", "56 <answer>unknown</answer>"),
        ],
    ),
    "answer lines": (
        "23",
        [
            "#### Apples\nThere are 3 bags of 6.\n#### Pears\nThere are 5.\n\n#### 23",
            *("#### 23\nThat took 2 steps.", "#### Step 1\nSo 18 + 5 = 23.", "#### 1. Apples\nThere are 23.", "####23"),
            *("#### <23>", "#### $23 ####", "####\n23", "#### 23 apples", "#### Final Answer\n23\n\nIt took 2 steps."),
            *("**Answer:** 23\nCheck: 9", "**Answer**: **23** in 2 days", "**Final Answer: 23** ✅", "Answer: 23\r\n2"),
            *(r"\textbf{Answer:} 23 of 50", "Final answer:\n\\[\n23\n\\]\nIt took 2 steps.", "The answer is 23!"),
            *("The answer is 23, since 2 are left.", "The answer is 18. Wait, the answer is 23."),
            "Final Answer: The final answer is $23$. I hope it is correct.",
            *("#### 23 apples\nIt took 2 steps.", '{"answer": "23"}', "The answer is *23*.", "The answer is 23.0!"),
            "The answer is approximately 23.\nIt took 2 steps.",
            "The answer is <|begin_of_box|>23<|end_of_box|>.",
            "Answer: We add 18 and 5.\nThat makes 23.",
            "The answer is 23. I hope this answer is clear.",
        ],
        [
            "#### Apples\nThere are 3 bags of 6.\n#### Pears\nThere are 5.\n\n#### 18",
            *("#### 18\nNot 23.", "The answer is 18 of 23.", "The answer is 23. Wait, the answer is 18.", "#### -23"),
            "There are 23. The answer is $n$.",
        ],
    ),
    "the last value": (
        "10",
        [
            *(
                "She has 10 eggs left.",
                "So, the total is **10**.",
                "20% of 50 = 10",
                "So it is 10, not 12.",
                "答案是10。",
            ),
            *(
                "5 + 5 = 10\nHope that helps!",
                "She makes 5 * 2 = $<<5*2=10>>10 a day.",
                "It is a 10% rise.",
                "2 times 5 = 10",
                "She runs 10 times a week.",
                "Total: 10",
            ),
            *(
                "She pays $10/day",
                "(That is 10 eggs)",
                "Totals:\n- 10 eggs",
                "So \\(5 \\times 2 = 10 \\text{ eggs}\\).",
            ),
            "\\begin{align*}\nx &= 5 \\cdot 2 \\\\\n&= 10\n\\end{align*}",
        ],
        ["She had 10 eggs and ate 3.", "It is -10.", "It is 1/10.", "It is 0.10", "It is 2^10.", "It is 10 million."],
    ),
    "letters that spell a word": (
        "2",
        ["It is 2 in all."],
        [r"\boxed{2at}", r"\boxed{an + 2}", "ax + by + 2", "Negative 2"],
    ),
    "a formula": (
        "4a - 2",
        [r"So the expression is \(4a-2\).", "The answer is $-2 + 4a$.", "It is 2(2a - 1) in all."],
        ["So the expression is 4a + 2.", "It is -2."],
    ),
    "a choice": (
        "B",
        [
            *("The answer is (B).", "**Answer: B**", "Answer: B) 12", "The answer is B because 3 * 4 = 12."),
            *("A gives 11. From this, the right option is B.", "Answer: B. 12", r"\boxed{B. 12}"),
            *(r"\boxed{\text{B: } 12}", r"\boxed{\textbf{B.}\ 12}"),
        ],
        ["The answer is A.", "The answer is B or C.", "B is too small. The answer is C.", "The answer is not B."],
    ),
}


@pytest.mark.parametrize("kind", REPLIES)
def test_the_final_answer_is_graded(kind, tmp_path):
    result, right, wrong = REPLIES[kind]
    row = {"prompt": [{"role": "user", "content": "How many?"}], "reward_model": {"ground_truth": result}}
    env = as_validation(write_rows(tmp_path, [row]), tmp_path)
    refused = [reply for reply in right if first_reward(env, 0, reply) != 1]
    accepted = [reply for reply in wrong if first_reward(env, 0, reply) != 0]
    assert (refused, accepted) == ([], [])


def test_a_box_repeated_from_the_question_gives_way_to_a_later_answer():
    question = r"What is 6 * 3? Answer like \boxed{42}."
    assert is_right("18", "I am to write it like \\boxed{42}.\nThe answer is 18.", question)
    assert not is_right("42", "I am to write it like \\boxed{42}.\nThe answer is 18.", question)
    assert is_right("42", r"It is \boxed{42}, after 2 steps.", question)


def calls_to_read(reply):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        final_answer(reply)
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("loop", LOOPS)
def test_ten_times_the_reply_takes_at_most_ten_times_the_calls(loop):
    calls_to_read(loop * 20)  # compiles the patterns
    assert calls_to_read(loop * 200) <= 11 * calls_to_read(loop * 20)


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_a_reply_that_loops_is_judged_like_any_other(loop):
    """Calls do not show a pattern that backtracks. On so long a reply, one would run into the task's time-out."""
    working = "So " + loop * (200_000 // len(loop))
    calls = EnvCalls(timeout=20)
    replies = (working + "z", working + " and so on, until \\boxed{18}")
    calls.submit(0, lambda: [is_right("18", reply) for reply in replies], blocking=False)
    assert calls.collect(wait=True) == [(0, [False, True])]
