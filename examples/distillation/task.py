"""Add four digits. The expert writes down the sum so far after each one."""

import random
from itertools import accumulate

PHRASES = ["<think>", "</think><answer>", "</answer>", " +", *(f" {number}" for number in range(36, -1, -1))]
NUMBERS = {"val": range(0, 10_000, 7), "train": [number for number in range(10_000) if number % 7]}


class Sums:
    max_actions = 1

    def reset(self, *, seed, options):
        self.digits = [int(digit) for digit in f"{random.Random(seed).choice(NUMBERS[options['split']]):04}"]
        return " +".join(f" {digit}" for digit in self.digits), {"instruction": "Add."}

    def step(self, action):
        is_right = action == str(sum(self.digits))
        return "", float(is_right), True, False, {"success": is_right}

    def expert(self):
        return "".join(f" {total}" for total in accumulate(self.digits)), [f" {sum(self.digits)}"]
