"""A run's conclusion in the terminal: what happened, why, what to do, and what that rests on."""

from collections.abc import Callable, Sequence

from rich.console import Console, RenderableType

from gradloc._record import Advice
from gradloc._tools.report import overview, responses, terminal, words
from gradloc._tools.report.checkpoints import way_back
from gradloc._tools.report.run import Run
from gradloc._tools.report.terminal import plain

_STYLES = {"healthy": "bold green", "at_risk": "bold yellow", "failed": "bold red"}
_MOST_RUNS = 3  # in full; a job that keeps starting again leaves many


def print_runs(runs: Sequence[Run], details: Callable[[Console, Run], None] | None = None, whole: bool = False) -> None:
    """Each run's conclusion, and after it its `details`. Unless `whole`, long lists are folded."""
    console = Console()
    shown = runs if whole else runs[:_MOST_RUNS]
    if runs[1:]:
        _print_list(console, runs)
    for run in shown:
        if run.shares_path:
            console.print(plain(""))
            console.rule(plain(f"Run {run.name}", "bold"), align="left")
        print_conclusion(console, run)
        if details:
            details(console, run)
        _print_basis(console, run, whole=whole)


def _print_list(console: Console, runs: Sequence[Run]) -> None:
    table = terminal.table("Run", "Steps", "Last written", "Conclusion")
    for run in runs:
        conclusion = run.diagnosis.conclusion
        said = _state(run) + (f" ({conclusion.cause})" if conclusion.cause else "")
        written = run.last_written[:16].replace("T", " ") + " UTC" if run.last_written else words.UNDEFINED
        span = f"{run.steps[0]} to {run.steps[-1]}" if run.steps else words.UNDEFINED
        table.add_row(*map(plain, (run.name, span, written)), plain(said, _STYLES.get(conclusion.state, "")))
    console.print(plain(f"{runs[0].path} holds {len(runs):,} runs. --run ID shows one alone.", "bold"), soft_wrap=True)
    console.print(table)


def _state(run: Run) -> str:
    conclusion = run.diagnosis.conclusion
    since = "" if conclusion.since_step is None else f", since step {conclusion.since_step}"
    return conclusion.state.replace("_", " ").capitalize() + since


def print_conclusion(console: Console, run: Run) -> None:
    conclusion, told = run.diagnosis.conclusion, overview.story(run)
    console.print(plain(_state(run), _STYLES.get(conclusion.state, "bold")))
    if told.lead:
        console.print(plain(told.lead))
    if not conclusion.cause and (spike := overview.largest_spike(run)):
        console.print(plain(overview.about_spike(spike), "yellow"))
    if told.events:
        _section(console, "What happened", terminal.bullets(told.events))
    if told.cause:
        _section(console, f"Cause: {conclusion.cause}", plain(told.cause))
    if quotes := responses.quotes(run):
        _section(console, "What the model wrote")
        for quote in filter(None, (quotes.before, quotes.after)):
            terminal.print_response(console, f"Step {quote.step}, {quote.chosen}", quote.kept, whole=False)
        if quotes.note:
            console.print(plain(quotes.note, "dim"))
    if conclusion.advice.text or conclusion.advice.overrides:
        _section(console, "What to do", plain(conclusion.advice.text or ""))
        _print_overrides(console, conclusion.advice)
    back = way_back(run)
    resume = back.advice
    if conclusion.cause and (said := " ".join(filter(None, (overview.last_good_step(conclusion), resume.text)))):
        _section(console, "Where to go back to")
        console.print(plain(said), soft_wrap=True)  # with no hard line breaks, which would cut the path
        _print_overrides(console, resume)
        if back.threat:
            console.print(plain(""), plain(back.threat, "yellow"), sep="\n")


def _section(console: Console, title: str, *body: RenderableType) -> None:
    """It is not indented, since scripts take a line that begins with exactly two spaces for one to paste."""
    terminal.section(console, title)
    for part in body:
        console.print(part)


def _print_overrides(console: Console, advice: Advice) -> None:
    if advice.overrides:
        console.print()
        console.print(plain("  " + " ".join(words.paste(advice)), "bold green"), soft_wrap=True)


def _print_basis(console: Console, run: Run, *, whole: bool) -> None:
    if missing := overview.not_checked(run, whole=whole):
        _section(console, "Not checked", terminal.bullets(missing))
    if said := overview.reading(run, whole=whole):
        _section(console, "What was read")
        for line in said:  # with no hard line breaks, which would cut a path or a column's name
            console.print(plain(line, "dim"), soft_wrap=True)
