import zlib


class Lottery:
    """Rewards are a hash of the task and the action, so they vary even under a random model."""

    max_actions = 1

    def reset(self, *, seed, options):
        self.seed = seed
        return f"Task {seed}.", {"instruction": "Say something."}

    def step(self, action):
        reward = zlib.crc32(f"{self.seed}{action}".encode()) % 100 / 100
        return f"That earned {reward}.", reward, False, False, {"success": reward > 0.5}
