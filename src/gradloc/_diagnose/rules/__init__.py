"""The rules for a run's causes, a module for each link from the rollout to the update. docs/causes.md lists them."""

from gradloc._diagnose.rule import Rule
from gradloc._diagnose.rules import engine, loss, passes, reward_parts, rewards, signal, tokens, update, weights

# One mistake often shows in the links after its own as well. So among rules of one kind, the earlier one wins.
_MODULES = (passes, tokens, engine, rewards, reward_parts, signal, loss, weights, update)
_DECLARED = (each for module in _MODULES for each in vars(module).values())
RULES = {
    each.name: each
    for each in sorted((each for each in _DECLARED if isinstance(each, Rule)), key=lambda each: each.kind)
}
