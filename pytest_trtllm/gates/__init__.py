"""Pure statistics: numbers in, a Verdict out."""
