"""Does blame name what is wrong with a run? Real training, in which GradLoc is not told."""
