"""The benchmark's figures as Markdown."""

from statistics import median

from tabulate import tabulate

from benchmarks.verdicts.rules import CALIBRATED, CONSTANTS

RULES = (CALIBRATED, *CONSTANTS)
LARGE = 20


def verdicts(correct, faulty):
    rows, notes = [], []
    for precision in ("float32", "float16", "bfloat16"):
        pairs, seeded = ([trial for trial in trials if trial.precision == precision] for trials in (correct, faulty))
        large = [trial for trial in seeded if trial.size > LARGE or precision != "float32"]
        rows.append(_row(f"{precision}: false alarms", pairs, wrong=False))
        if precision == "float32":
            rows.append(_row(f"{precision}: misses, over {LARGE} times PyTorch's error", large, wrong=True))
            rows.append(_row(f"{precision}: misses, smaller", [t for t in seeded if t.size <= LARGE], wrong=True))
        else:
            rows.append(_row(f"{precision}: misses, structural", large, wrong=True))
        for title, trials in (("correct", pairs), ("faulty", seeded)):
            if unjudged := sum(trial.unjudged for trial in trials):
                rows.append((f"{precision}: {title}, and asked for a tolerance", len(trials), unjudged))
        notes += _notes(precision, pairs, large)
    return "\n".join([tabulate(rows, ("", "of", *RULES), "github"), "", _by_kind(faulty), "", *notes])


def _row(title, trials, wrong):
    calibrated = sum(trial.passes[CALIBRATED] == wrong and not trial.unjudged for trial in trials)
    return title, len(trials), calibrated, *(sum(t.passes[rule] == wrong for t in trials) for rule in CONSTANTS)


def _by_kind(faulty):
    large = [trial for trial in faulty if trial.precision == "float32" and trial.size > LARGE]
    kinds = sorted({trial.kind for trial in large})
    rows = [_row(kind, [trial for trial in large if trial.kind == kind], wrong=True) for kind in kinds]
    return tabulate(rows, ("float32 misses by kind", "of", *RULES), "github")


def _notes(precision, pairs, faults):
    if judged := [trial for trial in pairs if not trial.unjudged]:
        worst = max(judged, key=lambda trial: trial.used)
        yield (
            f"{precision}: correct pairs use a median {median(trial.used for trial in judged):.2f} of their limit, "
            f"at most {worst.used:.2f} ({worst.label})"
        )
    for trial in pairs:
        if trial.unjudged or not trial.passes[CALIBRATED]:
            yield f"  {'unjudged' if trial.unjudged else 'false alarm'}: {trial.label} ({trial.used:.2f} of the limit)"
    for trial in faults:
        if trial.passes[CALIBRATED]:
            outcome = "unjudged fault" if trial.unjudged else "miss"
            yield f"  {outcome}: {trial.label} ({trial.size:.0f} times PyTorch's error, {trial.used:.2f} of the limit)"


def costs(runs):
    rows = [(name, *pair) for name, pair in runs.items()]
    rows += [(summary.__name__, *map(summary, zip(*runs.values(), strict=True))) for summary in (median, max)]
    return tabulate(rows, ("reference runs to calibrate", "float32", "float16"), "github", floatfmt=".0f")
