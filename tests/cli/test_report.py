import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import fastragen
from fastragen.cli.program import main
from fastragen.run.folder import write_episodes
from tests.support.chat import END, TEMPLATE, call, play_chat
from tests.support.helpers import read_lines
from tests.support.synthetic import Lottery
from tests.support.training import train
from tests.support.vision import Gallery, vision_folder

MARKUP = '</pre></script><img src=x onerror="window.broken=1"><script>window.broken=1</script>{{ 6 * 7 }}'


class Marked(Lottery):
    def reset(self, *, seed, options):
        return MARKUP + super().reset(seed=seed, options=options)[0], {}


@pytest.fixture
def page():
    if (chromium := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page(offline=True)


def plotted(page, selector):
    return page.eval_on_selector_all(f"{selector} .js-plotly-plot", "charts => charts.map(chart => chart.data)")


@pytest.mark.slow
def test_a_finished_and_a_growing_run_side_by_side(page, make_config, tmp_path):
    run, growing = tmp_path / "run", tmp_path / "<img src=x onerror=window.broken=1>"
    rows = train(
        make_config(
            env={"name": "tests.cli.test_report:Marked"},
            filter={"strategy": "top_k_abs", "value": 1},
            gradients={"every": 1, "buckets": 3},
            collapse={"every": 1, "window": 1},
            eval={"every": 1},
        )
    )
    shutil.copytree(run, growing, ignore=shutil.ignore_patterns("model", "checkpoints"))
    (growing / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-40])
    file = run / "rollouts/train_000002.jsonl"
    file.write_text(file.read_text().replace('"reply": "', '"reply": "<b>bold</b>'))
    assert main(["report", str(run), str(growing), "-o", str(tmp_path / "out/r.html")]) == 0

    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.extend([message.text] * (message.type == "error")))
    page.on("request", lambda request: requests.extend([request.url] * (not request.url.startswith("data:"))))
    page.goto((tmp_path / "out/r.html").as_uri())
    success, reward, information, entropy, path, *_ = plotted(page, "#overview")
    assert [trace["y"] for trace in success[:2]] == [[row["val/success"] for row in rows[:n]] for n in (3, 2)]
    assert reward[0]["y"] == [row["val/reward"] for row in rows]
    for chart, key in ((information, "mi_seq_estimate"), (entropy, "conditional_entropy_est")):
        assert chart[0]["y"] == [row[f"collapse_first_turn_sample/{key}"] for row in rows[1:]]
    assert path[0]["y"] == [row["alarm/signal"] for row in rows[1:]]
    dropped, kept = plotted(page, "#variances")[0]
    largest = [max(row[f"rollout/group_variance/{group}"] for group in range(3)) for row in rows[1:]]
    assert (kept["name"], kept["y"], len(dropped["y"])) == ("kept", largest, 4)
    assert plotted(page, "#gradients")[1][0]["y"] == [rows[1][f"gradients/{bucket}/task"] for bucket in (1, 2, 3)]
    assert {trace["name"]: trace["y"] for trace in plotted(page, "#time")[0]}["update"] == [
        r["time/update"] for r in rows[1:]
    ]

    page.locator("#matrices select").first.select_option("all turns, step 1")
    scores = read_lines(run / "mi/collapse_trajectory_sample_000001.json")[0]["scores"]
    shown = plotted(page, "#matrices [hidden] + :not([hidden])")[0][0]["z"]
    assert [row.index(max(row)) for row in shown] == [row.index(max(row)) for row in scores]

    columns = page.locator("#episodes .prompt:visible")
    assert columns.count() == 6
    assert len({columns.nth(n).bounding_box()["y"] for n in range(3)}) == 1
    assert MARKUP in columns.first.inner_text()
    assert "<b>bold</b>" in columns.first.inner_text()
    page.locator("#episodes select").first.select_option("train, step 1")
    assert "<b>bold</b>" not in columns.first.inner_text()
    assert [page.locator(f"td:text('{text}')").count() for text in ("Done", "Not finished", "1 of 2")] == [1, 1, 1]
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.locator("th:text('Algorithm')").bounding_box()["width"] > 60  # not a letter a line
    assert page.locator("#variances .xtick").all_text_contents() == ["1", "2", "0", "1", "2"]
    assert (problems, len(requests), page.evaluate("window.broken"), page.locator("img").count()) == ([], 1, None, 0)


class Measured(Lottery):
    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"metrics": {MARKUP: len(action)}}


@pytest.mark.slow
def test_the_update_the_tasks_metrics_and_what_differs(page, make_config, tmp_path):
    env = {"name": "tests.cli.test_report:Measured"}
    changes = {"algorithm": {"kl_coef": 0.1}, "train": {"lr_schedule": "linear"}, "collapse": {"every": 1}}
    rows = train(make_config(env=env, output_dir=str(tmp_path / "a"), **changes))
    train(make_config(output_dir=str(tmp_path / "b")))

    def open_report(*names):
        assert main(["report", *(str(tmp_path / name) for name in names), "-o", str(tmp_path / "r.html")]) == 0
        page.goto((tmp_path / "r.html").as_uri())
        return " ".join(page.locator("h2, h3").all_text_contents())

    open_report("a", "b")
    keys = "train/loss", "train/grad_norm", "rollout/entropy", "train/dominance", "train/kl", "train/lr"
    for chart, key in zip(plotted(page, "#update"), keys, strict=True):
        assert chart[0]["y"] == [row[key] for row in rows]
    assert plotted(page, "#own-metrics")[0][0]["y"] == [row[f"train/metrics/{MARKUP}"] for row in rows]
    assert (page.locator("#own-metrics h3").text_content(), page.evaluate("window.broken")) == (MARKUP, None)
    table = [row.locator("td").all_text_contents() for row in page.locator("#differences tr").all()[1:]]
    assert [row[0] for row in table] == ["env.name", "algorithm.kl_coef", "train.lr_schedule", "collapse.every"]
    assert table[2][1:] == ["linear", "constant"]
    path = page.locator("div:has(> h3:text('Path through'))")
    labels = [label.bounding_box() for label in path.locator(".annotation-text").all()]
    points = [point.bounding_box() for point in path.locator(".point").all()]
    assert len(labels) == 4 and points
    assert all(a["y"] + a["height"] < b["y"] or b["y"] + b["height"] < a["y"] for a in labels for b in points)

    headings = open_report("b")
    assert "Gradient norm" in headings
    assert [name for name in ("KL", "Mutual", "matrix", "by reward", "own metrics", "differ") if name in headings] == []


def test_a_run_with_nothing_yet_and_things_that_are_not_runs(make_config, tmp_path, capsys):
    run = Path(train(config := make_config(train={"steps": 1}, rollout={"save_every": 0})) and config.output_dir)
    text = (run / "metrics.jsonl").read_text()
    for metrics, status in ((text, 0), ("", 0), (text.replace('"version": 1', '"version": 2'), 2)):
        (run / "metrics.jsonl").write_text(metrics)
        assert main(["report", str(run)]) == status
    assert "No rollouts have been saved" in (run / "report.html").read_text()
    assert (run / "report.html").read_text().count("<td>not measured</td>") == 2  # success, and the regime
    assert main(["report", str(tmp_path)]) == 2
    errors = capsys.readouterr().err
    assert ("needs a newer fastragen" in errors, "not a run's folder" in errors) == (True, True)


def shout(text: str) -> str:
    """Say it back."""
    return MARKUP


@pytest.mark.slow
def test_tool_calls_and_each_reward_are_shown_as_text(page, make_config, tmp_path):
    env = {"tools": [shout], "reward": {"short": lambda answer, row: len(answer) < 3, "long": lambda answer, row: 1}}
    config = make_config(model={"chat_template": str(TEMPLATE)}, env=env, train={"steps": 1})
    fastragen.train(config)
    replies = [f"<think>so</think>{call('shout', json.dumps({'text': MARKUP}))}{call('other')}{END}", f"5{END}"]
    write_episodes(tmp_path / "run/rollouts/train_000001.jsonl", 1, "train", play_chat(replies, env))
    assert main(["report", str(tmp_path / "run")]) == 0
    page.goto((tmp_path / "run/report.html").as_uri())
    assert page.locator("#rewards h3").all_inner_texts() == ["short", "long"]
    assert page.locator("#tools h3").all_inner_texts() == ["Calls of shout", "Calls that reached no tool"]
    assert page.locator(".reasoning").all_inner_texts() == ["so", "5"]
    made, unknown = page.locator(".call").all_inner_texts()
    assert made == f"shout(text={json.dumps(MARKUP)})\n→ {MARKUP}" and "no tool 'other'" in unknown
    assert (page.locator(".failed").count(), page.evaluate("window.broken")) == (1, None)


@pytest.mark.slow
def test_images_are_shown_and_held_once(page, make_config, tmp_path, tmp_path_factory):
    model = {"name": vision_folder(tmp_path_factory, "qwen3_vl")}
    train(make_config(model=model, env={"name": Gallery, "seeds": 1}, train={"steps": 1}))
    (episode, *_) = read_lines(tmp_path / "run/rollouts/train_000001.jsonl")
    (tmp_path / "run/rollouts" / episode["images"][1]["file"]).unlink()
    path = tmp_path / "r.html"
    assert main(["report", str(tmp_path / "run"), "-o", str(path)]) == 0
    page.goto(path.as_uri())
    sizes = page.eval_on_selector_all(".prompt > pre img", "all => all.map(i => [i.naturalWidth, i.naturalHeight])")
    assert sizes == [[32, 16]] * 3
    assert "there is no file" in page.text_content(".prompt > pre")
    assert path.read_text().count("data:image/jpeg;base64,/9j") == len(list(tmp_path.glob("run/rollouts/images/*")))
