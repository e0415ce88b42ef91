"""Train and evaluate from Python, on a task that is defined here, with a callback that can end the run early."""

import random

import fastragen


class Larger:
    max_actions = 1

    def reset(self, *, seed, options):
        self.digits = random.Random(seed).sample(range(10), 2)
        return "{} or {}?".format(*self.digits), {"instruction": "Name the larger digit."}

    def step(self, action):
        is_right = action == str(max(self.digits))
        is_offered = action in map(str, self.digits)
        return "", float(is_right), True, False, {"success": is_right, "metrics": {"is_offered": is_offered}}


def stop_when_learnt(metrics, episodes):
    print(f"  for example: {episodes[0].turns[0].observation} {episodes[0].turns[0].reply!r}")
    return metrics["train/success"] >= 0.9


def main(**overrides):
    config = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "env": {"name": Larger},
        "rollout": {"group_size": 8, "max_turns": 1, "max_tokens": 1, "think": False},
        "train": {"steps": 20, "lr": 2e-5, "lr_schedule": "cosine", "token_budget": 1024},
        "eval": {"every": 0, "episodes": 64},
        "checkpoint": {"every": 0},
        "output_dir": "runs/larger",
    }
    run = fastragen.train(config, overrides=overrides, callback=stop_when_learnt)
    summary = fastragen.evaluate(config, overrides=overrides | {"model.name": run.model_dir})
    print(f"After {len(run.metrics)} steps, success is {summary['success']:.0%}.")


if __name__ == "__main__":
    main()
