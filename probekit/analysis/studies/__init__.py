"""One module per study. Each defines `STUDY`, a `StudyDefinition`."""
