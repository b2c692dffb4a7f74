"""`gradloc watch`: follow a run from another process, and tell its owner what changes."""
