"""Adapters from training frameworks to `gradloc.Watcher`. Only this package and the demo import verl or TRL."""
