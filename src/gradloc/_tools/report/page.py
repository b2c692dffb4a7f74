"""`gradloc report`: how a run went, or how several compare, as one HTML page that needs no network."""

import base64
import hashlib
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from gradloc._record import Conclusion
from gradloc._runlog.errors import Unusable
from gradloc._text import printable
from gradloc._tools.report import (
    command,
    compare,
    curves,
    effects,
    glossary,
    overview,
    patterns,
    payload,
    profiles,
    responses,
    timeline,
    turns,
    words,
)
from gradloc._tools.report.checkpoints import way_back
from gradloc._tools.report.detail import Allowance, detail, linked_places
from gradloc._tools.report.load import DUMP_FOLDER
from gradloc._tools.report.run import Run
from gradloc._version import __version__

_DESCRIPTION = (
    "Write how a run went to one HTML page that works offline. Link to a spike with FILE#step=12, and move between "
    "spikes with j and k. For a long run, the page shortens each spike and thins the curves, and says so."
)
_SCRIPTS = ("shared.js", "charts.js", "profile.js", "responses.js", "spike.js", "list.js", "page.js")
_WORST_FIRST = ("failed", "at_risk", "flat", "healthy", "too_early")
_MOST_RUNS = 6  # of one folder; each has a colour
_SPIKES_IN_A_PACK = 50
_MOST_RECURRING = 1_000  # of each kind; the download has them all
# Downloads get the room that the rest leaves of this size, and never less than the least.
_MOST_BYTES, _LEAST_FOR_DOWNLOADS = 14_000_000, 500_000


@dataclass(frozen=True)
class Subject:
    """A run on the page, under a short name."""

    name: str
    run: Run
    conclusion: Conclusion


@command.reporting_errors
def main(argv: Sequence[str]) -> int:
    parser = command.parser_for("report", _DESCRIPTION)
    parser.add_argument("others", metavar="OTHER", type=Path, nargs="*", help="runs to lay over the first")
    parser.add_argument(
        "--output", type=Path, default="gradloc_report.html", metavar="FILE", help="the page (default: %(default)s)"
    )
    arguments = parser.parse_intermixed_args(argv)
    output = arguments.output.expanduser()
    found = [command.read_runs(path, arguments) for path in (arguments.path, *arguments.others)]
    runs = [run for of_path in found for run in of_path[:_MOST_RUNS]]
    command.refuse_own_data(output, runs, "report.html")
    if arguments.others and (empty := next((run for run in runs if run.is_empty), None)):
        raise Unusable(words.summary(empty))
    for of_path in (of_path for of_path in found if of_path[_MOST_RUNS:]):
        names = ", ".join(run.name for run in of_path[_MOST_RUNS:])
        of_path[0].log.notes.append(f"{of_path[0].path} holds more runs, which --run ID shows: {names}.")
    subjects = [Subject(name, run, run.diagnosis.conclusion) for name, run in zip(_names(runs), runs, strict=True)]
    partings = [(other, compare.parting(runs[0], other.run)) for other in subjects[1:]]
    page = _render(subjects, partings)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(page.encode())
    except OSError as error:
        raise Unusable(f"Cannot write {output}: {error.strerror}. Give --output a file in a writable folder.") from None
    command.name_skipped(runs)
    for each in subjects:
        state = "" if each.run.is_empty else f"{overview.headline(each.run)}. "
        print(printable(f"{each.name}: " * bool(partings) + state + words.summary(each.run)))
        for note in () if each.run.is_empty else each.run.log.notes:
            print(printable(note))
    for other, parting in partings:
        print(printable(f"{subjects[0].name} against {other.name}: {' '.join(parting.sentences)}"))
    for each in subjects if partings else ():
        print(printable(f"{each.name} {overview.how_it_ended(each.run)}"))
    print(printable(f"Report: {output}"))
    return command.BAD_INPUT if runs[0].skipped and runs[0].is_empty else 0


def _names(runs: Sequence[Run]) -> list[str]:
    """Each run's path, without the ends that all of them share."""
    places = [(run.folder if run.watched else run.path).resolve().parts for run in runs]
    paths = [(*place, f"run {run.name}") if run.shares_path else place for run, place in zip(runs, places, strict=True)]
    if len(set(paths)) < len(paths):
        return [f"run {number}" for number in range(1, len(runs) + 1)]
    if len(paths) == 1:
        return [paths[0][-2] if paths[0][-1] == DUMP_FOLDER else paths[0][-1]]
    start = min(len(os.path.commonprefix(paths)), min(map(len, paths)) - 1)
    paths = [path[start:] for path in paths]
    while all(path[1:] and path[-1] == paths[0][-1] for path in paths):
        paths = [path[:-1] for path in paths]
    return ["/".join(path) for path in paths]


def _render(subjects: Sequence[Subject], partings: Sequence[tuple[Subject, compare.Parting]]) -> str:
    """The curves are those of every run. The profile and the spikes are those of the run that fared worst."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(words=words, patterns=patterns, glossary=glossary, overview=overview, way_back=way_back)
    environment.globals.update(curves=curves, effects=effects, responses=responses, turns=turns)
    environment.filters["quoted"] = lambda path: shlex.quote(str(path))
    own = resources.files(__package__) / "templates"
    # Only plotly's script is needed. Its Python side, which would load numpy, is not.
    plotly = (resources.files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    scripts = [(own / name).read_text(encoding="utf-8") for name in _SCRIPTS]

    main = min(subjects, key=lambda each: (*_WORST_FIRST, each.conclusion.state).index(each.conclusion.state))
    run, usual = main.run, profiles.usual(main.run, main.conclusion)
    every = patterns.recurring(run.listed)
    recurring = {title: entries[:_MOST_RECURRING] for title, entries in every.items()}
    timelines = [timeline.timeline(each.run, each.name) for each in subjects]
    drawn = {key for each in timelines for key in each["metrics"]}
    if run.listed or any(each["norm"]["x"] for each in timelines):
        drawn.add(glossary.NORM)
    panels = curves.panels((each.run for each in subjects), drawn)
    with_responses, kept = payload.kept_responses(run)
    data: dict[str, Any] = {
        "runs": timelines,
        "main": next(index for index, each in enumerate(subjects) if each is main),
        "partings": [parting.step for _, parting in partings if parting.step is not None],
        "panels": [[key, timeline.label(glossary.metric(key)[0]).replace("<br>", " ")] for key in panels],
        "metrics": curves.metric_names(drawn, main.conclusion.cause, panels),
        "responses": with_responses,
        "loggedAs": {key: glossary.own_key(key) for key in drawn} if run.health else {},
        "marks": timeline.spike_marks(run),
        "spikes": payload.entries(run),
        "recurring": payload.recurrences(recurring),
        "profiles": payload.run_profiles(run, main.conclusion, usual),
        "facets": glossary.FACETS,
        "packSize": _SPIKES_IN_A_PACK,
    }
    packs = {"plotly": payload.pack_bytes(plotly.encode()), "run": payload.pack(data), "responses": payload.pack(kept)}
    packs |= {f"spikes-{index}": pack for index, pack in enumerate(_spike_packs(environment, run, recurring, usual))}
    room = _MOST_BYTES - sum(map(len, (*scripts, *packs.values())))
    return environment.get_template("page.html").render(
        subjects=subjects,
        main=main,
        panels=panels,
        partings=partings,
        data=data,
        unlisted=sum(len(every[title]) - len(entries) for title, entries in recurring.items()),
        verdicts=_tally(run, [[words.verdict_name(spike.record)] for spike in run.listed]),
        causes=_tally(run, [patterns.causes(spike.record) for spike in run.listed]),
        packs={name: Markup(pack) for name, pack in packs.items()},
        downloads=[payload.downloads(each.run, max(room // len(subjects), _LEAST_FOR_DOWNLOADS)) for each in subjects],
        logged=[{glossary.NORM, *each["metrics"]} & drawn for each in timelines],
        style=Markup((own / "page.css").read_text(encoding="utf-8")),
        scripts=map(Markup, scripts),
        hashes=Markup(" ".join(map(_hash, (plotly, *scripts)))),
        version=__version__,
        written=datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
    )


def _spike_packs(
    environment: jinja2.Environment, run: Run, recurring: dict[str, list[patterns.Recurrence]], usual: profiles.Usual
) -> Iterator[str]:
    """Each spike's view and data. The browser unpacks a pack when one of its spikes is opened."""
    allowance, template = Allowance.among(run.listed), environment.get_template("spike.html")
    linked = linked_places((entry for entries in recurring.values() for entry in entries), allowance)
    for start in range(0, len(run.listed), _SPIKES_IN_A_PACK):
        views = []
        for index, spike in enumerate(run.listed[start : start + _SPIKES_IN_A_PACK], start):
            spike = overview.with_known_cause(run, spike)
            shown = detail(spike, allowance, linked[index], usual)
            views.append(shown.data | {"html": template.render(spike=spike, detail=shown, allowance=allowance)})
        yield payload.pack(views)


def _tally(run: Run, names: list[list[str]]) -> list[tuple[str, int]]:
    """How many standing spikes have each name. One that only abandoned spikes have is still offered."""
    counts = Counter[str]()
    for spike, own in zip(run.listed, names, strict=True):
        counts.update(dict.fromkeys(own, int(not spike.abandoned)))
    return counts.most_common()


def _as_text(value: Any) -> Any:
    """Applied to all that a template prints. Jinja then escapes the markup."""
    return words.safe(value) if type(value) is str else value


def _hash(script: str) -> str:
    """The page's security policy lets these scripts run, and no other."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
