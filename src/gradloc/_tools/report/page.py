"""`gradloc report`: a run's spikes as one HTML page that needs no network."""

import base64
import hashlib
import os
import shlex
from collections.abc import Sequence
from datetime import datetime, timezone
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from gradloc._text import printable
from gradloc._tools.report import command, patterns, words
from gradloc._tools.report.detail import Allowance, detail
from gradloc._tools.report.load import HEALTH_LOG, RECORDS, Run, Unreadable, load
from gradloc._tools.report.timeline import timeline
from gradloc._version import __version__


def main(argv: Sequence[str]) -> int:
    parser = command.parser_for("report", "Write a run's spikes to one HTML page that works offline.")
    parser.add_argument(
        "--output", type=Path, default="gradloc_report.html", metavar="FILE", help="the page (default: %(default)s)"
    )
    arguments = parser.parse_args(argv)
    output = arguments.output
    command.tolerate_any_encoding()
    if output.name == HEALTH_LOG or output.match(RECORDS) or output.resolve() == arguments.path.resolve():
        command.complain(f"--output {output} names the run's own data. Give another name, such as report.html.")
        return command.BAD_INPUT
    try:
        run = write_page(arguments.path, output)
    except Unreadable as error:
        command.complain(str(error))
        return command.BAD_INPUT
    except OSError as error:
        command.complain(f"Cannot write {output}: {error.strerror}. Give --output a file in a writable folder.")
        return command.BAD_INPUT
    command.name_skipped(run.skipped)
    print(printable(words.summary(run)))
    print(printable(f"Report: {output}"))
    return command.BAD_INPUT if run.skipped and not run.spikes and not run.health else 0


def write_page(path: str | os.PathLike[str], output: str | os.PathLike[str]) -> Run:
    """Write the page for the run at `path`, and return what was read. Raises Unreadable if there is no such path."""
    run = load(path)
    page = _render(run)
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    Path(output).write_bytes(page.encode())
    return run


def _render(run: Run) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(words=words, patterns=patterns)
    environment.filters["json"] = _json
    own = resources.files(__package__) / "templates"
    # Only plotly's script is needed. Its Python side, which would load numpy, is not.
    sources = [resources.files("plotly") / "package_data" / "plotly.min.js", own / "charts.js", own / "page.js"]
    scripts = [source.read_text(encoding="utf-8") for source in sources]
    allowance = Allowance.among(run.spikes)
    return environment.get_template("page.html").render(
        run=run,
        folder=str(run.folder.resolve()),
        quoted=lambda file: shlex.quote(str(file)),
        details=(detail(spike, allowance) for spike in run.spikes),
        allowance=allowance,
        timeline=timeline(run),
        recurring=patterns.recurring([spike.record for spike in run.spikes]),
        style=Markup((own / "page.css").read_text(encoding="utf-8")),
        scripts=map(Markup, scripts),
        hashes=Markup(" ".join(map(_hash, scripts))),
        version=__version__,
        written=datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
    )


def _as_text(value: Any) -> Any:
    """Applied to all that a template prints. Jinja then escapes the markup."""
    return words.safe(value) if type(value) is str else value


def _json(value: Any) -> Markup:
    """JSON that cannot end the script element around it."""
    return Markup(msgspec.json.encode(value).decode().replace("<", "\\u003c"))


def _hash(script: str) -> str:
    """The page's security policy lets these scripts run, and no other."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
