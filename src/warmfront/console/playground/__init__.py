"""The playground's back end: two requests and a gap in, the rule engine's verdict out."""
