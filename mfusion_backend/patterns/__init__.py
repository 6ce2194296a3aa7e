"""Named patterns: their formulas, and how they are found in the IR."""
