"""Hold GradLoc's conclusion, and rldoctor's, against labelled logs of real runs."""
