"""What a release stored is read with all of today's fields."""

from dataclasses import fields

from fastragen.episode import Episode, Turn
from fastragen.run.reading import read_episodes


def test_an_old_episode_has_every_field_and_is_not_taken_to_be_whole(release):
    episode = read_episodes(release / "ppo_lora/eval/001/episodes.jsonl")[0]
    assert episode.keys() >= {field.name for field in fields(Episode)} - {"token_versions", "token_sets"}
    assert episode["turns"][0].keys() >= {field.name for field in fields(Turn)}
    assert episode["cut_off"] is None
