"""Judge a folder of labelled logs with GradLoc and with rldoctor, and print the scores as Markdown."""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.field import labels, tools
from benchmarks.markdown import table

_TOOLS = {
    "GradLoc": tools.gradloc,
    "rldoctor, from `WARNING`": partial(tools.rldoctor, severity="WARNING"),
    "rldoctor, `CRITICAL` only": partial(tools.rldoctor, severity="CRITICAL"),
}
# For each score: the runs that it is about, and what counts. None means that the tool cannot be asked this.
_SCORES = {
    "Collapses with no alarm": (lambda run: run.label == "collapsed", lambda run, said: said.first_alarm is None),
    "Bad runs that end healthy": (lambda run: run.label != "healthy", lambda run, said: said.ends_healthy),
    "The labelled symptom is named": (
        lambda run: run.label != "healthy" and run.kind in labels.SYMPTOMS_OF_KIND,
        lambda run, said: None if said.symptoms is None else bool(said.symptoms & labels.SYMPTOMS_OF_KIND[run.kind]),
    ),
    "Healthy runs that ever alarm": (
        lambda run: run.label == "healthy",
        lambda run, said: said.first_alarm is not None,
    ),
    "Healthy runs that end healthy": (lambda run: run.label == "healthy", lambda run, said: said.ends_healthy),
    "Healthy runs with three symptoms or more": (
        lambda run: run.label == "healthy",
        lambda run, said: None if said.symptoms is None else len(said.symptoms) >= 3,
    ),
}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.field", description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="holds runs/, and labels.tsv with the columns run, label, kind, source"
    )
    parser.add_argument("--source", nargs="+", metavar="NAME", help="judge only the runs of these repositories")
    arguments = parser.parse_args(argv)
    try:
        runs = labels.read(arguments.folder)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if arguments.source:
        if unknown := set(arguments.source) - {run.source for run in runs}:
            parser.error(f"labels.tsv has no run whose source is {', '.join(sorted(unknown))}")
        runs = [run for run in runs if run.source in arguments.source]
    said = {name: {run: tool(run.path) for run in runs} for name, tool in _TOOLS.items()}
    print(f"Runs: {len(runs)}. Repositories: {len({run.source for run in runs})}.\n")
    print(_scores(said), _leads(said["GradLoc"]), _stops(said["GradLoc"]), sep="\n\n")


def _scores(said):
    rows = [["Logs not read", *(sum(each is None for each in of_tool.values()) for of_tool in said.values())]]
    for name, (is_about, counts) in _SCORES.items():
        row = [name]
        for of_tool in said.values():
            results = [counts(run, each) for run, each in of_tool.items() if each and is_about(run)]
            row.append("" if None in results else f"{sum(results)} of {len(results)}")
        rows.append(row)
    return table(["", *said], rows)


def _leads(said):
    """A positive lead is an alarm before the step from which the reward fell."""
    rows = [
        [
            run.name,
            each.first_alarm,
            each.fall,
            None if None in (each.first_alarm, each.fall) else each.fall - each.first_alarm,
            each.stop,
            each.last_step,
        ]
        for run, each in said.items()
        if each and run.label == "collapsed"
    ]
    return table(["Collapse", "First alarm", "The reward falls", "Lead in steps", "Stop", "Last step"], rows)


def _stops(said):
    """What `on_failure=stop` would have done. The saved steps are those that were logged after it."""
    rows = []
    for label in labels.LABELS:
        runs = [each for run, each in said.items() if each and run.label == label]
        stopped = [each for each in runs if each.stop is not None]
        saved, steps = sum(each.last_step - each.stop for each in stopped), sum(each.last_step for each in runs)
        rows.append([label, f"{len(stopped)} of {len(runs)}", f"{saved:,} of {steps:,}"])
    return table(["Label", "Runs that would be stopped", "Steps saved"], rows)


if __name__ == "__main__":
    main()
