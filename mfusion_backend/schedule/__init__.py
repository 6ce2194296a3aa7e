"""From fused groups to tile programs, and from a whole graph to a plan."""
