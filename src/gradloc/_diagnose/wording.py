"""Numbers and profiles as parts of sentences."""

from collections.abc import Sequence

from gradloc._record import LabelShare, Profile, ProfileSummary
from gradloc._search.probe import TOTAL_TOLERANCE

FACETS = {
    "data_source": "of data source {}",
    "rank": "on rank {}",
    "sample": "of sample {}",
    "rollout_ratio": "for which trainer probability over rollout probability is {}",
    "routing": "whose routing is {}",
    "policy_ratio": "with a policy ratio of {}",
    "truncated": "in responses that reach the length limit",
    "token": 'that read "{}"',
    "position": "at position {}",
    "probability": "with a probability of {}",
    "advantage_sign": "with a {} advantage",
}
_OTHERS = "all others"
_LONGEST_LIST = 4


def always_uneven(facet: str) -> bool:
    """Unlikely tokens carry most of any gradient, so these facets speak only if no other does."""
    return facet in ("probability", "advantage_sign")


def tokens_with(facet: str, label: str) -> str:
    """The words that follow "tokens"."""
    return FACETS[facet].format(label)


def listed(items: Sequence[str]) -> str:
    """As in "a, b and c". The end of a long list is only counted."""
    if len(items) > _LONGEST_LIST:
        items = [*items[: _LONGEST_LIST - 1], f"{len(items) - _LONGEST_LIST + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def number(value: float) -> str:
    """Three significant digits, written out where that is still easy to read."""
    return f"{float(f'{value:.3g}'):,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def percent(share: float) -> str:
    return f"{share:.0%}" if not 0 < abs(share) < 0.01 else f"{100 * share:.1g}%"


def adds_up(profile: Profile | None) -> bool:
    """Whether there is a profile whose shares can be trusted."""
    return profile is not None and abs(profile.total - 1) <= TOTAL_TOLERANCE


def term_share(profile: Profile | None, term: str) -> float:
    labels = profile.facets.get("term", []) if profile is not None and adds_up(profile) else []
    return sum(each.share for each in labels if each.label == term)


def outstanding_label(profile: Profile) -> tuple[str, LabelShare] | None:
    """The label that holds most of the gradient with the fewest tokens, if its share is twice its token share."""
    found = [
        (facet, each)
        for facet in FACETS
        for each in profile.facets.get(facet, [])
        if each.share >= max(0.5, 2 * each.token_share) and each.label not in (_OTHERS, "false")
    ]
    # Among facets that single out much the same tokens, the first in the table is the most useful.
    return max(
        found,
        key=lambda pair: (not always_uneven(pair[0]), round(pair[1].share - pair[1].token_share, 1)),
        default=None,
    )


def where_it_lies(profile: Profile | None) -> str:
    """One sentence on a profile; none if there is no profile."""
    if profile is None:
        return ""
    if not adds_up(profile):
        return f"Forward passes account for {percent(profile.total)} of the {profile.of}, so its shares say little."
    for term in ("entropy", "auxiliary", "KL"):
        if (share := term_share(profile, term)) >= 0.5:
            return f"{percent(min(share, 1))} of the {profile.of} comes from the {term} term."
    if (found := outstanding_label(profile)) is None:
        largest = percent(profile.tokens[0].share) if profile.tokens else "none"
        return f"No facet stands out in the {profile.of}, and its largest token holds {largest}."
    facet, label = found
    tokens = f"the {percent(label.token_share)} of tokens {tokens_with(facet, label.label)}"
    return f"{percent(label.share)} of the {profile.of} comes from {tokens}."


def summary_of(profile: Profile, *, ordinary: bool = False) -> ProfileSummary:
    """That of an `ordinary` step can be compared with others. Samples differ by batch, and are left out."""
    shares = {
        facet: {
            each.label: [round(each.share, 3), round(each.token_share, 3)] for each in labels if each.label != _OTHERS
        }
        for facet, labels in profile.facets.items()
        if ordinary and facet != "sample" and adds_up(profile)
    }
    terms = profile.facets.get("term", []) if adds_up(profile) else []
    return ProfileSummary(
        {each.label: each.share for each in terms}, where_it_lies(profile), shares if ordinary else None
    )
