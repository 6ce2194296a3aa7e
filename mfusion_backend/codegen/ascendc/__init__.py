"""The Ascend C generator, for Atlas A2 and A3."""
