"""The cause `nonfinite`: the first tensor, term or layer that is NaN or infinite, and in which pass."""

from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.evidence import Evidence, NotFinite

_WEIGHTS = "Find what the loss is divided by: a count of tokens or of accumulation steps is 0."
_ENTROPY = "Look for logits of minus infinity, which give 0 times infinity. Mask with a large finite number instead."
_OUTPUT_LAYERS = "the output layers"
_SOURCES = {
    "weights": ("The aggregation weights are not finite", _WEIGHTS),
    "loss_scale": (
        "The loss's derivative is not finite for every token, though its inputs are finite, which points to the "
        "aggregation weights",
        _WEIGHTS,
    ),
    "policy_ratio": (
        "The policy ratio overflows, because the old log-prob is far below the new one",
        "Clamp the difference of the log-probs before the loss takes its exponential.",
    ),
    "reference_ratio": (
        "The ratio to the reference policy overflows in the KL term",
        "Clamp the difference of the log-probs before the KL term takes its exponential.",
    ),
    "entropy": ("The entropy term is not finite", _ENTROPY),
    "auxiliary": ("The auxiliary loss is not finite", "Check how that term is computed, and its coefficient."),
    "loss": (
        "The loss's own derivative is not finite, though all its inputs are",
        "Look for an exponential, a logarithm or a division in the loss.",
    ),
}


def nonfinite_cause(
    found: NotFinite | None,
    first_bad: tuple[str | None, str] | None,
    evidence: Evidence,
    *,
    droppable: bool,
) -> Cause:
    """`first_bad` is the layer and the pass in which the model's own values turn bad, if they do."""
    options: list[Option] = []
    if found is not None and found.source != "log_probs":
        plain = f"The value in {found.source} is not finite", f"Find where that value in {found.source} comes from."
        sentence, advice = _SOURCES.get(found.source, plain)
        if found.padding:
            sentence += ". That is at padding, where multiplying by the mask does not stop a NaN"
            advice += " Mask with torch.where rather than a product, ahead of that operation."
    else:
        layer, direction = first_bad or (None, "forward" if found else "backward")
        sentence = f"The {'activations' if direction == 'forward' else 'gradients'} stop being finite"
        sentence += f"{f' in {layer}' if layer else ''}, in the {direction} pass"
        sentence += "; the forward pass is finite" * (direction == "backward")
        advice = f"Check the weights and the inputs of {layer or 'the model'}."
        if direction == "backward" and layer in (None, _OUTPUT_LAYERS) and evidence.entropy_term:
            sentence += ". The likeliest source is the entropy term, whose derivative can be NaN where its value is not"
            advice = _ENTROPY
        elif direction == "backward" and layer == _OUTPUT_LAYERS:  # they lie above all attention
            advice = "Look at how the logits are masked, scaled and turned into log-probs."
        elif direction == "backward":
            advice = f"Try another attention kernel, and look for a norm of zero in {layer or 'the model'}."
        if evidence.half_precision:
            options.append(Option("Use bfloat16, whose range is far wider than that of float16.", "bfloat16"))
    if droppable:
        options.append(Option(f"{advice} Until then, step without it.", "on_spike", "drop"))
    return Cause("nonfinite", f"{sentence}.", (*options, Option(advice)))
