"""Exit codes: one for each verdict, and those of a command that reached none."""

EXIT_CODES = {"intact": 0, "changed": 1, "unmarked": 3, "inconclusive": 4}
BAD_INPUT, FAULT, INTERRUPTED, CLOSED_PIPE = 2, 70, 130, 141
