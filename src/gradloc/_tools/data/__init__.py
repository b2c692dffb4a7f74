"""`gradloc prepare-data`: questions and answers as verl's data files."""
