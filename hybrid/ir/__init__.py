"""The loop IR: nodes, dtypes, operators, and the printer, verifier and interpreter."""
