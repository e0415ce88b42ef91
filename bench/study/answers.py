"""The tables that docs/study.md quotes from, made from the results alone."""

import numpy as np

from bench.study import alarms
from bench.study.records import Record
from bench.study.stats import first_fall, mean, rank_correlation, share, table

Arms = dict[str, list[Record]]

_FIGURES = {"success": "Validation success", "mi": "MI", "entropy": "Entropy"}
_OF_LAKE = _FIGURES | {"accuracy": "Accuracy"}
_PREDICTORS = {
    "final_mi": "MI of a whole reasoning, in either convention",
    "final_token_mi_paper": "MI for a token, `paper`",
    "final_token_mi_ragen": "MI for a token, `ragen`",
    "final_mi_zscore_paper": "Trajectory MI z-score, `paper`",
    "final_mi_zscore_ragen": "Trajectory MI z-score, `ragen`",
    "final_entropy": "Entropy",
}
TERMS = {"task": "Task", "entropy": "Entropy", "kl": "KL"}


def of_study(results: Record) -> list[str]:
    arms = results["arms"]
    return [
        changes(arms["none"]),
        order_of_falls(arms["none"]),
        first_to_fall(arms),
        endings(arms),
        gains(arms),
        gradient_slopes(results["gradients"]),
        correlations(arms),
        alarms.rates([record for records in arms.values() for record in records]),
    ]


def changes(records: list[Record]) -> str:
    rows = []
    for key, title in _OF_LAKE.items():
        early, final = column(records, f"early_{key}"), column(records, f"final_{key}")
        rows.append((title, mean(early), mean(final), mean(final - early, "+.2f")))
    return table(("", "Early", "Final", "Change"), rows)


def order_of_falls(records: list[Record]) -> str:
    rows = []
    for loss in (0.1, 0.25, 0.5):
        mi, success = _falls(records, loss)
        rows.append((f"{loss:.0%}", _when(mi), _when(success), share((mi < success).tolist())))
    return table(("A fall of", "MI", "Training success", "MI fell first"), rows)


def first_to_fall(arms: Arms) -> str:
    falls = [_falls(records, 0.1) for records in arms.values()]
    rows = [
        ("MI", *((mi < success).sum() for mi, success in falls)),
        ("Success", *((success < mi).sum() for mi, success in falls)),
    ]
    return table(("First to fall by 10%", *(f"`{arm}`" for arm in arms)), rows)


def endings(arms: Arms) -> str:
    return table(
        ("Arm", "Groups kept", *_OF_LAKE.values(), "Lost half"),
        [
            (
                f"`{arm}`",
                f"{column(records, 'groups_kept').mean():.1f}",
                *(mean(column(records, f"final_{key}")) for key in _OF_LAKE),
                sum(map(alarms.has_collapsed, records)),
            )
            for arm, records in arms.items()
        ],
    )


def gains(arms: Arms) -> str:
    """Paired by seed."""

    def over(arm: str, key: str) -> str:
        return mean(column(arms["top_p"], key) - column(arms[arm], key), "+.2f")

    rows = [(f"`{arm}`", over(arm, "final_success"), over(arm, "final_mi")) for arm in arms if arm != "top_p"]
    return table(("`top_p` minus", "Validation success", "MI"), rows)


def gradient_slopes(records: list[Record]) -> str:
    def slope(record: Record, term: str, least: float) -> float:
        variances, norms = np.ravel(record["reward_variance"]), np.ravel(record[term])
        return np.polyfit(np.log(variances[variances > least]), np.log(norms[variances > least]), 1)[0]

    rows = []
    for term, title in TERMS.items():
        norms = column(records, term).mean(1)
        slopes = (mean([slope(record, term, least) for record in records], "+.2f") for least in (0, 0.01))
        rows.append((title, mean(norms[:, 0]), mean(norms[:, -1]), *slopes))
    return table(("Term", "Norm in the lowest bucket", "In the highest", "Slope", "Slope above 0.01"), rows)


def correlations(arms: Arms) -> str:
    def grid(key: str) -> np.ndarray:
        return np.stack([column(records, key) for records in arms.values()], 1)

    success = grid("final_success")
    rows = [
        (title, rank_correlation(grid(key), success), rank_correlation(grid(key), success, within_arms=True))
        for key, title in _PREDICTORS.items()
    ]
    return table(("Final", "Over all runs", "Within arms"), rows)


def of_quickstart(results: Record) -> list[str]:
    arms, forms = results["arms"], {"success": ".0%", "mi": ".2f", "entropy": ".2f", "commonest_share": ".0%"}

    def change(record: Record, key: str) -> str:
        return " → ".join(format(record[f"{time}_{key}"], forms[key]) for time in ("early", "final")).replace("-", "−")

    each = table(
        ("Arm", "Seed", "Groups kept", *_FIGURES.values(), "Commonest reasoning"),
        [
            (f"`{arm}`", record["seed"], f"{record['groups_kept']:.1f}", *(change(record, key) for key in forms))
            for arm, records in arms.items()
            for record in records
        ],
    )
    return [each, gains(arms)]


def column(records: list[Record], key: str) -> np.ndarray:
    return np.array([record[key] for record in records])


def _falls(records: list[Record], loss: float) -> tuple[np.ndarray, ...]:
    """The steps at which MI, and success, had lost that share."""
    curves = [record["curves"] for record in records]
    return tuple(np.array([first_fall(own["step"], own[key], loss) for own in curves]) for key in ("mi", "success"))


def _when(steps: np.ndarray) -> str:
    fell = steps[np.isfinite(steps)]
    return f"{len(fell)} of {len(steps)}" + (f", at steps {fell.min():g} to {fell.max():g}" if len(fell) else "")
